"""The Blackwell planner: its defaults, its columns, and what it refuses."""

import itertools

import pytest
import yaml

from fmhagen.codegen.emit.build import module_text, plan_file
from fmhagen.codegen.spec.errors import SpecError

LATENT = {"qk": 576, "v": 512}
PINNED = {"s": {"at": 0}, "p": {"at": 32, "reuses": "s"}, "o": {"at": 128}}
FP8_CACHE = {"kv_dtype": "e4m3"}
ALL_FP8 = {"kv_dtype": "e4m3", "q_dtype": "e4m3"}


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


def test_with_no_tmem_in_the_spec_that_refusal_points_at_the_slice(spec):
    _, line, *_ = refusal(spec(512, tiler={"q": 128, "v": 512})).splitlines()
    assert line.endswith("v: 512")


def test_a_layout_that_is_too_wide_gets_the_fixes_that_fit(spec):
    message = refusal(spec(256, tmem={"s": {"stages": 2}, "p": {}, "o": {}}))
    assert message.splitlines()[-4:] == [
        "  s [0, 256)   p [256, 320)   o [320, 576)",
        "  any one of these fits:",
        "    tmem.p: {reuses: s}    512 columns",
        "    tmem.s: {stages: 1}    448 columns",
    ]


@pytest.mark.parametrize(
    ("head_dim", "keys", "ctas", "tile_q", "p_in_s", "polynomial"),
    [
        (64, {}, 1, 256, False, True),
        (128, {}, 2, 256, True, True),
        (128, {"mask": "causal"}, 1, 256, True, True),
        (128, {"mask": "causal", "arch": "B300"}, 1, 256, True, False),
        (128, {"decode": True}, 1, 64, False, True),
        (128, {"schedule": {"order": "planned"}}, 1, 128, False, True),
        ({"qk": 192, "v": 128}, {}, 2, 256, True, False),
        (192, {}, 1, 128, False, False),
        (256, {"mask": "causal"}, 2, 128, True, False),
        (512, {"batch": "varlen"}, 2, 64, False, False),
        (512, {"schedule": {"cta_group": 1}}, 1, 64, False, False),
        (LATENT, {}, 2, 64, False, False),
        (LATENT, {"operands": {"v": "k"}}, 1, 64, False, False),
    ],
)
def test_defaults(spec, head_dim, keys, ctas, tile_q, p_in_s, polynomial):
    plan = plan_file(spec(head_dim, **keys)).main
    assert (plan.cta_group, plan.tile_q, plan.p_in_s, plan.v_slices) == (ctas, tile_q, p_in_s, 1)
    assert (plan.tmem["s"].stages, plan.rescale_threshold, plan.polynomial_exp2 > 0) == (2, 32, polynomial)


@pytest.mark.parametrize(
    "keys",
    [
        {"tiler": {"q": 128}},
        {"tiler": {"kv": 128}},
        {"tiler": {"v": 256}},
        {"operands": {"q": "smem"}},
        {"operands": {"p": "tmem"}},
        {"tmem": {"s": {}}},
        {"smem": {"kv": {"stages": 3}}},
        {"schedule": {"cluster": 1}},
    ],
)
def test_a_spec_that_pins_any_of_its_layout_keeps_one_cta_of_128_rows(spec, keys):
    plan = plan_file(spec(512, **keys)).main
    assert (plan.cta_group, plan.tile_q, plan.v_slices) == (1, 128, 2)
    assert [region.span for region in plan.tmem.regions] == ["[0, 256)", "[0, 64) and [128, 192)", "[256, 512)"]


@pytest.mark.parametrize("head_dim", [64, 128, 256, 512, LATENT])
@pytest.mark.parametrize(
    "keys", [{}, {"decode": True}, {"schedule": {"order": "planned"}}, {"mask": {"indices": True}}]
)
def test_where_v_is_k_each_tile_is_loaded_once(spec, head_dim, keys):
    text = module_text(spec(head_dim, operands={"v": "k"}, **keys))
    assert "k.load(" in text and "v.load(" not in text


def test_every_kv_tile_that_the_mma_allows_plans(spec):
    for kv, ctas in itertools.product(range(16, 257, 16), (1, 2)):
        plan = plan_file(spec(tiler={"q": 128, "kv": kv}, schedule={"cta_group": ctas})).main
        assert (plan.tile_kv, plan.tmem["s"].size, plan.tmem["p"].size) == (kv, kv, kv // 2)


@pytest.mark.parametrize(
    ("stages", "p", "lead"), [(1, {}, 1), (3, {}, 2), (4, {}, 3), (1, "s", 0), (3, "s", 1), (4, "s", 2)]
)
def test_stages_of_s_let_the_scores_go_further_ahead(spec, stages, p, lead):
    regions = {"s": {"stages": stages}, "p": p and {"reuses": p}}
    assert plan_file(spec(tiler={"q": 128, "kv": 64}, tmem=regions)).main.lead == lead


@pytest.mark.parametrize(("head_dim", "columns"), [(72, 80), (96, 96), (160, 160), (320, 320), (448, 448)])
def test_p_v_is_padded_only_to_16_columns(spec, head_dim, columns):
    assert plan_file(spec(head_dim)).main.pv_columns == columns


def test_q_in_tmem_takes_half_of_its_columns(spec):
    plan = plan_file(spec(tiler={"q": 128}, operands={"q": "tmem"}, tmem={"q": {"at": 448}})).main
    assert [str(region) for region in plan.tmem.regions] == [
        "s [0, 256)",
        "p [256, 320)",
        "o [320, 448)",
        "q [448, 512)",
    ]


@pytest.mark.parametrize(
    ("card", "arch"), [("H100", "sm_90a"), ("h200", "sm_90a"), ("B200", "sm_100a"), ("GB300", "sm_103a")]
)
def test_a_cards_name_is_its_architecture(spec, card, arch):
    assert module_text(spec(arch=card)) == module_text(spec(arch=arch))


def test_every_multiple_of_8_plans_with_a_ring_that_can_load_ahead(spec):
    for head_dim in range(8, 513, 8):
        plan = plan_file(spec(head_dim)).main
        assert plan.channel("kv").stages >= 2, head_dim
        assert plan.pv_columns >= head_dim


@pytest.mark.parametrize("keys", [{}, FP8_CACHE, ALL_FP8, {**FP8_CACHE, "tiler": {"kv": 192}}])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_registers_are_handed_over_within_what_the_launch_has(spec, head_dim, keys):
    plan = plan_file(spec(head_dim, **keys)).main
    at_launch = 65536 // plan.threads // 8 * 8
    assert sum(role.threads * role.registers for role in plan.roles) <= at_launch * plan.threads
    assert all((role.registers > at_launch) == (role.name == "softmax") for role in plan.roles)


@pytest.mark.parametrize(("source", "kv", "keys"), [("tmem", 64, 32), ("smem", 128, 64), ("smem", 64, 64)])
def test_parts_of_p_never_share_a_row_of_smem(spec, source, kv, keys):
    assert plan_file(spec(operands={"p": source}, tiler={"kv": kv})).main.part_keys == keys


@pytest.mark.parametrize(
    ("keys", "ctas", "tile_q", "wideners"),
    [
        (FP8_CACHE, 2, 128, 4),
        ({**FP8_CACHE, "decode": True}, 1, 64, 4),
        ({**FP8_CACHE, "tiler": {"q": 256}}, 1, 256, 2),
        (ALL_FP8, 2, 256, 2),
        ({**ALL_FP8, "mask": "causal", "schedule": {"order": "dynamic"}}, 1, 256, 1),
        ({**ALL_FP8, "schedule": {"order": "planned"}}, 1, 128, 4),
    ],
)
def test_fp8_is_widened_by_a_warpgroup_or_by_the_warps_that_two_teams_leave(spec, keys, ctas, tile_q, wideners):
    plan = plan_file(spec(**keys)).main
    assert (plan.cta_group, plan.tile_q, plan.channel("kv").producer.arrivals) == (ctas, tile_q, wideners)
    assert plan.threads == 512
    assert all(role.end_warp == after.first_warp for role, after in itertools.pairwise(plan.roles))


@pytest.mark.parametrize("types", [FP8_CACHE, ALL_FP8])
@pytest.mark.parametrize("operands", [{}, {"v": "k"}])
@pytest.mark.parametrize(
    "keys", [{}, {"decode": True}, {"schedule": {"order": "planned"}}, {"mask": {"indices": True}}]
)
def test_every_multiple_of_16_plans_in_fp8_with_slots_that_can_be_widened(spec, types, operands, keys):
    for head_dim in [*range(16, 513, 16), LATENT]:
        plan = plan_file(spec(head_dim, operands=operands, **types, **keys)).main
        rows = 8 * plan.role("widen").warps
        assert plan.ring.k_keys % rows == plan.ring.v_keys % rows == 0, head_dim
        assert plan.shape.pv_mma_columns // plan.cta_group % 16 == 0, head_dim
        assert plan.channel("kv").stages >= 2, head_dim


@pytest.mark.parametrize(("types", "q_bytes", "loads_v"), [(FP8_CACHE, 64 * 512, False), (ALL_FP8, 64 * 256, True)])
def test_a_k_that_is_multiplied_in_fp8_does_not_serve_as_v(spec, types, q_bytes, loads_v):
    path = spec(256, decode=True, operands={"v": "k"}, **types)
    plan = plan_file(path).main
    assert (plan.smem["q"].size, plan.loads_v, plan.qk_columns) == (q_bytes, loads_v, 256)
    assert ("f8f6f4" in module_text(path)) == plan.fp8_qk == loads_v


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
        ({"tmem": {"s": {"stages": 4}}}, "TMEM needs 640 columns"),
        ({"tmem": {"q": {}}}, "`tmem.q` has no effect"),
        ({"tmem": {"s": {"stages": 1}, "p": {"reuses": "s", "stages": 2}}}, "to match the S that it reuses"),
        (
            {"tiler": {"q": 256}, "tmem": {"s": {"stages": 1}}},
            "must be 2, 3, 4, 5, 6, 7 or 8 with a Q tile of 256 rows",
        ),
        ({"tiler": {"q": 256}, "smem": {"kv": {"stages": 1}}}, "need 2 slots together"),
        ({"tiler": {"q": 192}}, "`tiler.q` must be 64, 128 or 256"),
        ({"tiler": {"kv": 72}}, "a multiple of 16 up to 256"),
        ({"tiler": {"kv": 96}, **FP8_CACHE}, "a multiple of 64 up to 256 with FP8"),
        ({"tiler": {"kv": 80}, "mask": {"tensor": "bool"}}, "a multiple of 32"),
        ({"tiler": {"q": 64, "kv": 96}, "decode": True}, "64, 128 or 256 for one CTA with 64 rows"),
        ({"tiler": {"q": 64}, "operands": {"p": "tmem"}}, "must be smem with a Q tile of 64 rows"),
        ({"schedule": {"cta_group": 2}, "decode": True}, "must be 1 with decode"),
        ({"schedule": {"cta_group": 2}, "operands": {"q": "tmem"}}, "must be 1 with Q in TMEM"),
        ({"schedule": {"cta_group": 2, "cluster": 1}}, "must be 2 with `cta_group: 2`"),
        ({"schedule": {"cta_group": 4}}, "must be 1 or 2"),
        ({"head_dim": 512, "tiler": {"q": 128}, "schedule": {"order": "planned"}}, "takes V whole"),
        ({"arch": "H100", "schedule": {"cta_group": 2}}, "only Blackwell"),
        ({"tiler": {"v": 256}}, "`tiler.v` must be 64 or 128"),
        ({"head_dim": 320, "tiler": {"v": 320}}, "one MMA covers at most 256 columns"),
        ({"head_dim": 256, "smem": {"kv": {"stages": 3}}}, "SMEM needs"),
        ({"head_dim": 640}, "above 576"),
        ({"operands": {"p": "smem"}, "tmem": {"p": {}}}, "`tmem.p` has no effect"),
        ({"operands": {"p": "rmem"}}, "must be smem or tmem"),
        ({"operands": {"q": "rmem"}}, "must be smem or tmem"),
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
        {"tiler": {"q": 64}},
        {"schedule": {"cta_group": 2}},
        {"schedule": {"order": "dynamic"}},
        {"schedule": {"order": "planned"}},
        {"operands": {"q": "tmem"}},
        {"tmem": {"s": {"stages": 3}}},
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
