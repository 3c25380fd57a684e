"""Seeded random specs are either refused with a cause or compile."""

import itertools
import re

import pytest
import yaml

from fmhagen.codegen.emit.build import module_text, plan_file
from fmhagen.codegen.families import make_program
from fmhagen.codegen.spec.errors import SpecError
from fmhagen.codegen.spec.schema import Spec
from tests.support import lints
from tools.random_specs import FP8_KINDS, KINDS, accepted_specs, backward_specs, fp8_specs, random_specs

ARCHS = ("sm_100a", "sm_90a")


def write(folder, values):
    path = folder / "random.yaml"
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return path


@pytest.mark.parametrize("arch", ARCHS)
def test_a_spec_is_refused_at_a_position_or_gives_a_module(arch, tmp_path):
    built = refused = 0
    for values in itertools.islice(random_specs(arch), 150):
        try:
            compile(module_text(write(tmp_path, values)), "random.py", "exec")
            built += 1
        except SpecError as error:
            assert re.match(r".*random\.yaml:\d+:\d+: error: \S+ \S+", str(error)), values
            refused += 1
    assert built >= 10 and refused >= 10


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("number", range(5))
def test_an_accepted_spec_compiles(arch, number, tmp_path, compiled):
    path = write(tmp_path, next(itertools.islice(accepted_specs(arch), number, None)))
    assert lints.unexplained(compiled(path).lints, plan_file(path).main) == []


@pytest.mark.parametrize("arch", ARCHS)
def test_fp8_specs_take_each_kind_in_turn_and_give_modules(arch, tmp_path):
    for kind, values in zip(FP8_KINDS, fp8_specs(arch), strict=False):
        assert kind.items() <= values.items() and "mKScale" in module_text(write(tmp_path, values))


@pytest.mark.parametrize(
    "keys",
    [
        *({"head_dim": head_dim} for head_dim in (16, 40, 72)),
        {"head_dim": 496, "dtype": "fp16"},
        {"head_dim": 328, "batch": "varlen"},
    ],
    ids=["16", "40", "72", "each column is stored by one piece of code", "whole blocks of padding are gathered"],
)
def test_an_odd_head_dim_compiles_with_no_spills(keys, tmp_path, compiled):
    assert compiled(write(tmp_path, {"arch": "sm_90a", "dtype": "bf16"} | keys)).spill_bytes == 0


@pytest.mark.parametrize("listing", [accepted_specs, backward_specs])
def test_thirty_blackwell_specs_cover_every_kind_of_kernel(listing):
    specs = list(itertools.islice(listing("sm_100a"), 30))
    plans = [make_program(Spec.model_validate(values)).main for values in specs]
    assert [number for number, is_of_kind in enumerate(KINDS) if not any(map(is_of_kind, plans))] == []
    pinned = {any("at" in region for region in values.get("tmem", {}).values()) for values in specs}
    assert pinned == {True, False}
    assert len({plan.tile_kv for plan in plans}) > 4 and len({plan.attention.order for plan in plans}) == 3
    assert any(plan.v_slices > 1 for plan in plans) and any(plan.ring.k_parts > 1 for plan in plans)
