"""The Hopper planners: what they choose, what always holds of a plan, and that no key is ignored."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fmhagen.codegen.check import plan_document
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.model.hardware import REGISTER_STEP, REGISTERS, SMEM
from fmhagen.codegen.spec.document import parse_document
from fmhagen.codegen.spec.errors import SpecError


def program(**keys):
    return plan_document(parse_document(yaml.safe_dump({"arch": "sm_90a", "dtype": "bf16", **keys}), "spec"))


def plan(**keys):
    return program(**keys).main


def code(**keys):
    """The module without its docstring, which would differ even if the kernel did not."""
    return render(program(**keys)).partition("from __future__")[2]


@pytest.mark.parametrize("decode", [False, True])
def test_every_head_dim_has_a_plan(decode):
    dims = list(range(8, 513, 8))
    assert [plan(head_dim=dim, decode=decode).attention.head_dim_v for dim in dims] == dims


def test_p_in_smem_takes_no_registers():
    tile = {"head_dim": 96, "mask": "causal", "tiler": {"q": 192, "kv": 128}}
    assert plan(**tile, operands={"p": "smem"}).tile_kv == 128
    with pytest.raises(SpecError, match="registers"):
        plan(**tile)


@settings(deadline=None, max_examples=300)
@given(
    qk=st.sampled_from([8, 64, 72, 128, 192, 256, 512]),
    v=st.sampled_from([None, 40, 128]),
    tiler=st.fixed_dictionaries({}, optional={"q": st.sampled_from([64, 128, 192, 256]), "kv": st.integers(1, 16)}),
    stages=st.none() | st.integers(1, 17),
    operands=st.fixed_dictionaries({}, optional={name: st.sampled_from(["smem", "rmem"]) for name in "qp"}),
    cluster=st.sampled_from([None, 1, 2]),
)
def test_an_accepted_plan_fits_the_gpu(qk, v, tiler, stages, operands, cluster):
    tiler = {name: 16 * size if name == "kv" else size for name, size in tiler.items()}
    keys = {"tiler": tiler, "operands": operands, "smem": {"kv": {"stages": stages}}, "schedule": {"cluster": cluster}}
    try:
        result = plan(head_dim={"qk": qk, "v": v or qk}, mask="causal", **keys)
    except SpecError as error:
        assert str(error).startswith("spec:")
        return
    assert result.smem.used <= SMEM.capacity
    at_launch = min(REGISTERS // result.threads // REGISTER_STEP * REGISTER_STEP, 255) * result.threads
    assert sum(role.threads * role.registers for role in result.roles) <= at_launch
    assert (result.tile_q, result.tile_kv) == (tiler.get("q", result.tile_q), tiler.get("kv", result.tile_kv))
    if qk <= 256:  # a team that sits out holds one V while it waits for a later K
        assert 2 * result.idle_steps + 2 <= result.channel("kv").stages


CHANGES = [
    {"dtype": "fp16"},
    {"mask": "causal"},
    {"mask": {"left": 5}},
    {"batch": "varlen"},
    {"cache": "padded"},
    {"cache": "paged"},
    {"cache": "paged", "tiler": {"page": 32}},
    {"decode": True},
    {"operands": {"v": "k"}},
    {"smem": {"kv": {"stages": 2}}},
    {"schedule": {"cluster": 2}},
    {"softmax": {"normalize": False}},
    {"softmax": {"lse": False}},
    {"softmax": {"rescale_threshold": 0}},
    {"softmax": {"rescale_threshold": 3}},
    {"softmax": {"sink": True}},
    {"softmax": {"softcap": 30}},
    {"softmax": {"score": "score - k_pos"}},
]
NARROW_CHANGES = [
    {"tiler": {"q": 128}},
    {"tiler": {"kv": 32}},
    {"operands": {"q": "rmem"}},
    {"operands": {"p": "smem"}},
]


@pytest.mark.parametrize(("head_dim", "changes"), [(128, CHANGES + NARROW_CHANGES), (512, CHANGES)])
def test_every_key_changes_the_kernel(head_dim, changes):
    assert len({code(head_dim=head_dim, **change) for change in [{}, *changes]}) == len(changes) + 1


@pytest.mark.parametrize("head_dim", [128, 512])
def test_a_feature_leaves_no_trace_where_it_is_not_asked_for(head_dim):
    text = code(head_dim=head_dim).lower()
    words = ["sink", "softcap", "logits", "seqlens", "page", "splits", "window_", "diagonal", "ragged"]
    assert [word for word in words if word in text] == []
