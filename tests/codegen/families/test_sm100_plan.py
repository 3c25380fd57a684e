"""The Blackwell planner: its defaults, its columns, and what it refuses."""

import pytest
import yaml

from fmhagen.codegen.emit.build import module_text, plan_file
from fmhagen.codegen.spec.errors import SpecError

PINNED = {"s": {"at": 0}, "p": {"at": 32, "reuses": "s"}, "o": {"at": 128}}


@pytest.fixture
def spec(tmp_path):
    def write(head_dim=128, **keys):
        path = tmp_path / "kernel.yaml"
        values = {"arch": "sm_100a", "dtype": "bf16", "head_dim": head_dim, **keys}
        path.write_text(yaml.safe_dump(values, sort_keys=False))
        return path

    return write


def refusal(path):
    with pytest.raises(SpecError) as caught:
        plan_file(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("head_dim", "tiler", "used", "allocated"),
    [(64, {}, 192, 256), (128, {}, 256, 256), (256, {}, 384, 512), (512, {"v": 256}, 384, 512)],
)
def test_columns_with_p_pinned_inside_s(spec, head_dim, tiler, used, allocated):
    plan = plan_file(spec(head_dim, tiler=tiler, tmem=PINNED)).main
    assert (plan.tmem.used, plan.tmem_allocated) == (used, allocated)
    assert [str(region) for region in plan.tmem.regions] == ["s [0, 128)", "p [32, 96)", f"o [128, {used})"]


def test_a_whole_v_of_512_is_refused_with_its_columns(spec):
    message = refusal(spec(512, tiler={"v": 512}, tmem=PINNED))
    assert "TMEM needs 640 columns, but sm_100a has 512" in message
    assert message.endswith("this fits:\n    tiler: {v: 256}    384 columns")


def test_a_layout_that_is_too_wide_gets_the_fixes_that_fit(spec):
    message = refusal(spec(256, tmem={"s": {"stages": 2}, "p": {}, "o": {}}))
    assert message.splitlines()[-4:] == [
        "  s [0, 256)   p [256, 320)   o [320, 576)",
        "  any one of these fits:",
        "    tmem.p: {reuses: s}    512 columns",
        "    tmem.s: {stages: 1}    448 columns",
    ]


@pytest.mark.parametrize(
    ("head_dim", "tile_q", "p_in_s", "v_slices", "polynomial"),
    [
        (64, 256, False, 1, True),
        (128, 256, True, 1, True),
        ({"qk": 192, "v": 128}, 256, True, 1, False),
        (192, 128, False, 1, False),
        (256, 128, True, 1, False),
        (512, 128, True, 2, False),
    ],
)
def test_defaults(spec, head_dim, tile_q, p_in_s, v_slices, polynomial):
    plan = plan_file(spec(head_dim)).main
    assert (plan.tile_q, plan.p_in_s, plan.v_slices) == (tile_q, p_in_s, v_slices)
    assert (plan.tmem["s"].stages, plan.rescale_threshold, plan.polynomial_exp2 > 0) == (2, 32, polynomial)


def test_every_multiple_of_8_plans_with_a_ring_that_can_load_ahead(spec):
    for head_dim in range(8, 513, 8):
        plan = plan_file(spec(head_dim)).main
        assert plan.channel("kv").stages >= 2, head_dim
        assert plan.v_slices * plan.o_columns >= head_dim


@pytest.mark.parametrize("head_dim", [128, 256])
def test_registers_are_handed_over_within_what_the_launch_has(spec, head_dim):
    plan = plan_file(spec(head_dim)).main
    at_launch = 65536 // plan.threads // 8 * 8
    assert sum(role.threads * role.registers for role in plan.roles) <= at_launch * plan.threads
    assert all((role.registers > at_launch) == (role.name == "softmax") for role in plan.roles)


@pytest.mark.parametrize(("source", "kv", "keys"), [("tmem", 64, 32), ("smem", 128, 64), ("smem", 64, 64)])
def test_parts_of_p_never_share_a_row_of_smem(spec, source, kv, keys):
    assert plan_file(spec(operands={"p": source}, tiler={"kv": kv})).main.part_keys == keys


def test_regions_are_packed_in_the_specs_order(spec):
    plan = plan_file(spec(tiler={"q": 128}, tmem={"o": {}, "p": {}, "s": {"stages": 1}})).main
    assert [str(region) for region in plan.tmem.regions] == ["o [0, 128)", "p [128, 192)", "s [192, 320)"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tmem": {"o": {"reuses": "s"}}}, "o cannot reuse s"),
        ({"tmem": {"s": {"at": 0}, "p": {"at": 32}}}, "p [32, 96) overlaps s [0, 128)"),
        ({"tmem": {"s": {"at": 0}, "p": {"at": 96, "reuses": "s"}}}, "must lie inside"),
        ({"tmem": {"s": {"at": 8}}}, "multiple of 32"),
        ({"tmem": {"s": {"stages": 3}}}, "`tmem.s.stages` must be 1 or 2"),
        ({"tmem": {"s": {"stages": 1}, "p": {"reuses": "s", "stages": 2}}}, "to match the S that it reuses"),
        ({"tiler": {"q": 256}, "tmem": {"s": {"stages": 1}}}, "must be 2 with a Q tile of 256 rows"),
        ({"tiler": {"q": 256}, "smem": {"kv": {"stages": 1}}}, "need 2 slots together"),
        ({"tiler": {"q": 64}}, "`tiler.q` must be 128 or 256"),
        ({"tiler": {"v": 256}}, "`tiler.v` must be 64 or 128"),
        ({"head_dim": 320, "tiler": {"v": 320}}, "one MMA covers at most 256 columns"),
        ({"head_dim": 256, "smem": {"kv": {"stages": 3}}}, "SMEM needs"),
        ({"head_dim": 640}, "above 576"),
        ({"operands": {"p": "smem"}, "tmem": {"p": {}}}, "`tmem.p` has no effect"),
        ({"operands": {"p": "rmem"}}, "must be smem or tmem"),
        ({"operands": {"q": "rmem"}}, "must be smem"),
        ({"schedule": {"cluster": 2}}, "must be 1"),
        ({"softmax": {"polynomial_exp2": 0.01}}, "rounded to sixteenths"),
    ],
)
def test_refusals(spec, keys, cause):
    assert cause in refusal(spec(**keys))


def test_every_key_changes_the_code(spec):
    def code(**keys):
        return module_text(spec(64, **keys)).split('"""', 2)[2]

    variants = [
        {},
        {"tiler": {"q": 128}},
        {"tiler": {"kv": 64}},
        {"operands": {"p": "smem"}},
        {"tmem": {"p": {"reuses": "s"}}},
        {"tmem": {"o": {"at": 0}}},
        {"tmem": {"s": {"stages": 1}}},
        {"tiler": {"q": 128}, "tmem": {"p": {"stages": 2}}},
        {"smem": {"kv": {"stages": 3}}},
        {"softmax": {"lse": False}},
        {"softmax": {"rescale_threshold": 0}},
        {"softmax": {"polynomial_exp2": 0}},
        {"softmax": {"polynomial_exp2": 0.5}},
    ]
    assert len({code(**keys) for keys in variants}) == len(variants)
