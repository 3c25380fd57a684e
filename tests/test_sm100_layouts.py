"""The planner's numbers and the kernels' addresses, held against the DSL's layout algebra."""

import json

import programs
import pytest

from fmhagen.codegen.build import module_text, plan_file


def layouts_of(lines, folder):
    spec, module = folder / "spec.yaml", folder / "module.py"
    spec.write_text(f"arch: sm_100a\ndtype: bf16\n{lines}")
    module.write_text(module_text(spec))
    programs.build("sm100_layouts", module, folder)
    return plan_file(spec), json.loads((folder / "layouts.json").read_text())


@pytest.mark.parametrize("lines", ["head_dim: 64\ntiler: {kv: 64}", "head_dim: 104", "head_dim: 512"])
def test_planned_columns_are_those_of_the_dsls_fragments(lines, tmp_path):
    plan, found = layouts_of(lines, tmp_path)
    assert found["columns"] == {region.name: region.size for region in plan.tmem.regions}


def canonical_address(start, row, k):
    """Where the ISA has an MMA find a 16-bit K-major element under the 128-byte swizzle, from its operand's start."""
    plain = start + row // 8 * 1024 + row % 8 * 128 + 2 * k
    return plain ^ (plain >> 7 & 7) << 4


@pytest.mark.parametrize("lines", ["head_dim: 256", "head_dim: 64\ntiler: {q: 256, kv: 64}"])
def test_each_thread_stores_p_where_the_mma_reads_it(lines, tmp_path):
    plan, found = layouts_of(f"{lines}\noperands: {{p: smem}}", tmp_path)
    bits, base, shift = found["swizzle"]

    def address(offset):
        plain = found["start"] + 2 * offset
        return plain ^ (plain >> shift & (1 << bits) - 1 << base)

    assert len(found["stored"]) == plan.smem["p"].stages
    for stage, (by_thread, by_step) in enumerate(zip(found["stored"], found["read"], strict=True)):
        # A cell is row + 128 * key. A thread's n-th score becomes its n-th P.
        stored = {
            cell: address(offset)
            for cells, offsets in zip(found["held"], by_thread, strict=True)
            for cell, offset in zip(cells, offsets, strict=True)
        }
        read = [address(offset) for step in by_step for offset in step]
        starts = [found["start"] + 2 * step[0] for step in by_step]
        assert [stored[cell] for cell in range(128 * plan.tile_kv)] == read
        assert read == [canonical_address(start, row, k) for start in starts for k in range(16) for row in range(128)]
        first = plan.smem["p"].start + stage * plan.smem["p"].stride
        assert sorted(read) == list(range(first, first + plan.smem["p"].size, 2))
