"""The backward planners: every head dim has a plan, no key is ignored, and scratch stays within its bound."""

import itertools

import pytest
import yaml

from fmhagen.codegen.check import plan_document
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.model.hardware import SMEM
from fmhagen.codegen.spec.document import parse_document
from fmhagen.runtime.module import Module
from fmhagen.verify.cases.jobs import bytes_of


def program(**keys):
    spec = {"arch": "sm_90a", "dtype": "bf16", "backward": True, **keys}
    return plan_document(parse_document(yaml.safe_dump(spec), "spec"), "backward")


def test_every_pair_of_widths_has_a_plan_that_fits():
    unequal = itertools.permutations([8, 64, 72, 128, 136, 256, 264, 512], 2)
    for qk, v in [*((dim, dim) for dim in range(8, 513, 8)), *unequal]:
        plan = program(head_dim={"qk": qk, "v": v}).main
        assert (plan.attention.head_dim_qk, plan.attention.head_dim_v) == (qk, v)
        assert plan.smem.used <= SMEM.capacity


@pytest.mark.parametrize(
    ("head_dim", "sections"),
    [
        (64, [{"deterministic": True}, {"tiler": {"q": 64}}, {"tiler": {"q": 64}, "stages": 2}]),
        (128, [{"deterministic": True}]),
        (512, [{"tiler": {"kv": 128}}, {"stages": 2}, {"stages": 3}]),
    ],
)
def test_every_key_changes_the_kernel(head_dim, sections):
    texts = [render(program(head_dim=head_dim, backward=section)) for section in [True, *sections]]
    assert len({text.partition("from __future__")[2] for text in texts}) == len(texts)


@pytest.mark.parametrize("batch", ["dense", "varlen"])
@pytest.mark.parametrize("head_dim", [16, 64, 128, 256, 512])
def test_scratch_stays_under_a_gigabyte_beyond_three_times_the_inputs(head_dim, batch):
    interface = Module.parse("m", render(program(head_dim=head_dim, batch=batch))).interface
    shapes = itertools.product([1, 64], [1, 1000, 2**14, 2**17], [(1, 1), (8, 1), (32, 8), (64, 64)])
    for sequences, length, (heads_q, heads_kv) in shapes:
        lengths = dict.fromkeys(["seq_q", "seq_k"], length) | dict.fromkeys(
            ["tokens_q", "tokens_k"], sequences * length
        )
        sizes = interface.with_scratch({"batch": sequences, "heads_q": heads_q, "heads_kv": heads_kv, **lengths}, 132)
        assert bytes_of(interface, "scratch", sizes) < 10**9 + 3 * bytes_of(interface, "input", sizes), sizes
