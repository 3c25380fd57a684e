"""The backward over chosen keys: every head dim has a plan, no key is ignored, and scratch is linear in the inputs."""

import itertools

import pytest
import yaml

from fmhagen.codegen.check import plan_document
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.model.hardware import REGISTERS, SMEM
from fmhagen.codegen.report.estimate import estimate
from fmhagen.codegen.spec.document import parse_document
from fmhagen.codegen.spec.errors import SpecError
from fmhagen.runtime.module import Module
from fmhagen.verify.cases.jobs import bytes_of

LATENT = {"head_dim": {"qk": 576, "v": 512}, "operands": {"v": "k"}}


def program(**keys):
    spec = {"arch": "sm_90a", "dtype": "bf16", "mask": {"indices": True}, "backward": True, **keys}
    return plan_document(parse_document(yaml.safe_dump(spec), "spec"), "backward")


def test_any_pair_of_widths_has_a_plan_that_fits():
    pairs = [*((dim, dim) for dim in range(8, 513, 56)), *itertools.permutations([8, 128, 136, 512], 2)]
    for keys in [LATENT, *({"head_dim": {"qk": qk, "v": v}} for qk, v in pairs)]:
        found = program(**keys)
        plan, (role,) = found.main, found.main.roles
        assert found.family == "sm90_scatter"
        assert plan.ctas_an_sm * plan.smem.used <= SMEM.capacity
        assert plan.ctas_an_sm * plan.threads * role.registers <= REGISTERS
        assert plan.dq_columns <= plan.attention.padded_qk <= 2 * plan.dq_columns


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"deterministic": True}, "cannot be deterministic"),
        ({"deterministic": False}, "`backward.deterministic` has no effect"),
        ({"tiler": {"q": 64}}, "`backward.tiler.q` has no effect"),
        ({"tiler": {"kv": 64}}, "`backward.tiler.kv` has no effect"),
        ({"stages": 2}, "`backward.stages` has no effect"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(section, words):
    with pytest.raises(SpecError, match=words):
        program(head_dim=128, backward=section)


def test_v_has_a_gradient_of_its_own_even_where_it_is_k():
    interface = Module.parse("m", render(program(**LATENT))).interface
    assert set(interface.gradients.values()) == {"q", "k", "v"}
    assert not interface.deterministic


@pytest.mark.parametrize(("batch", "cache"), list(itertools.product(["dense", "varlen"], ["dense", "padded"])))
@pytest.mark.parametrize("head_dim", [8, 512])
def test_scratch_does_not_grow_with_the_chosen_keys(head_dim, batch, cache):
    interface = Module.parse("m", render(program(head_dim=head_dim, batch=batch, cache=cache))).interface
    for heads_q, heads_kv in [(128, 1), (64, 64)]:
        lengths = dict.fromkeys(["seq_q", "seq_k", "tokens_q", "tokens_k"], 2**17)
        shape = {"batch": 1, "heads_q": heads_q, "heads_kv": heads_kv, **lengths}
        few, many = (interface.with_scratch({**shape, "chosen": chosen}, 132) for chosen in (1, 2048))
        assert bytes_of(interface, "scratch", many) == bytes_of(interface, "scratch", few)
        sums = 2 * 2**17 * heads_kv * max(4 * head_dim, 128)  # dK and dV in fp32, each in whole lines of 128 bytes
        rows = 2**17 * heads_q * 8
        assert bytes_of(interface, "scratch", few) - sums == pytest.approx(rows, rel=0.05)


def test_the_additions_bound_a_step():
    assert estimate(program(**LATENT).main).bounds == ["additions in L2"]
