"""Blackwell's backward planners: their TMEM regions, and what they refuse."""

import pytest
import yaml

from fmhagen.codegen.emit.build import module_text, plan_file
from fmhagen.codegen.spec.errors import SpecError


@pytest.fixture
def spec(tmp_path):
    def write(head_dim=128, backward=True, **keys):
        path = tmp_path / "kernel.yaml"
        values = {"arch": "sm_100a", "dtype": "bf16", "head_dim": head_dim, "backward": backward, **keys}
        path.write_text(yaml.safe_dump(values, sort_keys=False))
        return path

    return write


def regions(path):
    return {region.name: region.span for region in plan_file(path, "backward").main.tmem.regions}


@pytest.mark.parametrize("mask", ["none", {"indices": True}])
def test_every_head_dim_has_a_backward(spec, mask):
    for head_dim in [*range(8, 513, 8), {"qk": 576, "v": 512}]:
        plan = plan_file(spec(head_dim, mask=mask), "backward").main
        assert plan.tmem.fits and plan.smem.fits, head_dim
        assert (
            sum(role.threads * role.registers for role in plan.roles) <= 65536 // plan.threads // 8 * 8 * plan.threads
        )


def test_at_128_p_and_dq_overwrite_what_they_came_from(spec):
    own = {"s": "[0, 128)", "dp": "[128, 256)", "dk": "[256, 384)", "dv": "[384, 512)"}
    assert regions(spec()) == own | {"p": "[32, 96)", "dq": "[128, 256)"}


def test_at_64_every_region_has_columns_of_its_own(spec):
    plan = plan_file(spec(64), "backward").main
    assert plan.tmem.used == 512 and not any(region.reuses for region in plan.tmem.regions)


def test_above_128_scores_and_gradients_take_turns_in_two_slots(spec):
    assert regions(spec(512)) == {"sums": "[0, 512)", "s": "[0, 128) and [256, 384)", "dp": "[128, 256) and [384, 512)"}


def test_regions_go_in_the_specs_order_or_where_they_are_pinned(spec):
    found = regions(spec(backward={"tmem": {"dv": {}, "s": {"at": 384}}}))
    assert (found["dv"], found["s"], found["p"]) == ("[0, 128)", "[384, 512)", "[416, 480)")


def test_a_layout_that_does_not_fit_is_refused_with_its_columns_and_a_fix(spec):
    with pytest.raises(SpecError) as caught:
        plan_file(spec(backward={"tmem": {"p": {}}}))
    assert "TMEM needs 576 columns, but sm_100a has 512" in str(caught.value)
    assert "backward.tmem.p: {reuses: s}" in str(caught.value)


@pytest.mark.parametrize(
    ("head_dim", "backward", "keys", "cause"),
    [
        (128, {"tmem": {"sums": {}}}, {}, "`backward.tmem.sums` has no effect"),
        (512, {"tmem": {"dk": {}}}, {}, "`backward.tmem.dk` has no effect"),
        (64, {"tmem": {"p": {"reuses": "dp"}}}, {}, "p cannot reuse dp"),
        (64, {"tmem": {"p": {"reuses": "s", "at": 0}}}, {}, "must be 32 inside s"),
        (64, {"tmem": {"s": {"stages": 2}}}, {}, "`backward.tmem.s.stages` must be 1"),
        (512, {"tmem": {"sums": {"stages": 1}, "s": {"stages": 2}}}, {}, "must be 1"),
        (64, {"tmem": {"dk": {"at": 0}, "dv": {"at": 32}}}, {}, "overlaps"),
        (64, {"tiler": {"q": 64}}, {}, "must be 128"),
        (512, {"tiler": {"kv": 256}}, {}, "must be 128"),
        (128, {"stages": 3}, {}, "must be 2 to fit in SMEM"),
        (256, {"deterministic": False}, {}, "always is"),
        (64, {"deterministic": True}, {"mask": {"indices": True}}, "cannot be deterministic"),
        (64, {"tmem": {"s": {}}}, {"arch": "sm_90a"}, "sm_90a has no TMEM"),
    ],
)
def test_refusals(spec, head_dim, backward, keys, cause):
    with pytest.raises(SpecError) as caught:
        plan_file(spec(head_dim, backward, **keys))
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("head_dim", "variants"),
    [
        (
            64,
            [
                {"deterministic": True},
                {"stages": 2},
                {"tmem": {"p": {"reuses": "s"}}},
                {"tmem": {"dq": {"reuses": "dp"}}},
            ],
        ),
        (512, [{"stages": 2}, {"tmem": {"sums": {"stages": 1}}}, {"tmem": {"s": {}, "dp": {}}}]),
    ],
)
def test_every_key_changes_the_code(spec, head_dim, variants):
    codes = {module_text(spec(head_dim, each), "backward").split('"""', 2)[2] for each in [True, *variants]}
    assert len(codes) == len(variants) + 1
