"""The sweep's specs cover what they claim to, and build. test_gpu.py verifies them."""

import pytest

from fmhagen.codegen.spec import expressions
from fmhagen.loading.sources import module_of
from fmhagen.verify import reference
from tests.support import sweep


@pytest.mark.parametrize("arch", sweep.ARCHS)
def test_every_pair_of_feature_values_meets(arch):
    assert sweep.pairs_in(sweep.choices(arch)) == sweep.all_pairs()


def test_reference_and_sweep_have_every_function_of_the_grammar():
    assert reference._OPERATIONS.keys() == {*expressions.FUNCTIONS, "+", "-", "*", "/", "neg"}
    assert [
        name for name in (*expressions.FUNCTIONS, *expressions.VARIABLES) if name not in " ".join(sweep.SCORES)
    ] == []


@pytest.mark.parametrize("arch", sweep.ARCHS)
def test_each_builds_a_module_with_its_features(arch, tmp_path):
    for index, choice in enumerate(sweep.choices(arch)):
        built = module_of(sweep.write(f"sweep_{arch}_{index:02}", tmp_path)).interface
        found = {
            "head_dim": built.head_dim_v,
            "dtype": built.dtype,
            "sink": "sinks" in built.tensors,
            "softcap": built.softcap is not None,
            "score": built.score is not None,
            "batch": "varlen" if built.varlen else "dense",
            "cache": built.cache,
            "decode": built.decode,
            "result": {("lse",): "lse", (): "no lse", ("row_max", "row_sum"): "partial"}[built.statistics],
            "v_is_k": built.v_is_k,
        }
        assert found | {"mask": choice["mask"]} == choice


@pytest.mark.parametrize("arch", sweep.ARCHS)
def test_narrow_and_wide_heads_meet_both_drawn_orders_and_pages_of_any_size(arch, tmp_path):
    built = [module_of(sweep.write(name, tmp_path)).interface for name in sweep.specs() if f"dealt_{arch}" in name]
    kinds = {(each.head_dim_v > 256, each.planned) for each in built if each.planned or "tickets" in each.tensors}
    assert len(kinds) == 4
    assert {each.cache for each in built if each.planned} == {"dense", "padded", "paged"}
    assert 1 in {each.page for each in built}
