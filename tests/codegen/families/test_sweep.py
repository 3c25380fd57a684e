"""The sweep's specs cover what they claim to, and build. test_gpu.py verifies them."""

import itertools

import pytest

from fmhagen.codegen.emit.build import plan_file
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


@pytest.mark.parametrize("family", sweep.FP8_FAMILIES)
def test_each_kind_of_fp8_meets_every_feature_on_each_family(family, tmp_path):
    names = [name for name in sweep.fp8_specs() if name[:-3] == f"sweep_fp8_{family}"]
    paths = [sweep.write(name, tmp_path) for name in names]
    assert {type(plan_file(path).main).__module__.split(".")[-2] for path in paths} == {family}
    built = [module_of(path).interface for path in paths]
    groups = [list(group) for _, group in itertools.groupby(built, lambda each: (each.kv_dtype, each.q_dtype))]
    assert [(group[0].kv_dtype, group[0].q_dtype) for group in groups] == [
        ("e4m3", None),
        ("e4m3", "e4m3"),
        ("e5m2", None),
    ]
    for group in groups:
        assert len({each.cache for each in group}) == len({each.mask for each in group}) == 4
        lacking = {"dropout", "attn_mask", "indices", "where", "offset"} if family == "sm90_thin" else set()
        tensors = {name for each in group for name in each.tensors}
        assert {"sinks", "dropout", "attn_mask", "indices", "row_sum"} - lacking <= tensors
        for feature in {"softcap", "score", "where", "offset", "varlen", "v_is_k", "planned", "host_splits"} - lacking:
            assert {bool(getattr(each, feature)) for each in group} == {False, True}


def test_four_more_run_p_v_in_fp8(tmp_path):
    plans = [plan_file(sweep.write(name, tmp_path)).main for name in sweep.fp8_specs() if "_pv_" in name]
    assert [plan.fp8_pv for plan in plans] == [True] * 4
    assert len({plan.attention.cache for plan in plans}) == 4
