"""The planner's numbers and the kernels' addresses, held against the DSL's layout algebra."""

import json

import pytest

from fmhagen.codegen.emit.build import module_text, plan_file
from tests.support import programs

ARCHS = {"sm100": "sm_100a", "sm90": "sm_90a"}


def layouts_of(lines, folder, family="sm100"):
    spec, module = folder / "spec.yaml", folder / "module.py"
    spec.write_text(f"arch: {ARCHS[family]}\ndtype: bf16\n{lines}")
    module.write_text(module_text(spec))
    programs.build(f"{family}_layouts", module, folder)
    return plan_file(spec).main, json.loads((folder / "layouts.json").read_text())


@pytest.mark.parametrize("lines", ["head_dim: 64\ntiler: {kv: 64}", "head_dim: 104", "head_dim: 512"])
def test_planned_columns_are_those_of_the_dsls_fragments(lines, tmp_path):
    plan, found = layouts_of(lines, tmp_path)
    assert found["columns"] == {region.name: region.size for region in plan.tmem.regions}


def address_in(found, offset):
    """The byte address of an offset into the module's sP, under that tensor's own swizzle."""
    bits, base, shift = found["swizzle"]
    plain = found["start"] + 2 * offset
    return plain ^ (plain >> shift & (1 << bits) - 1 << base)


def canonical_address(start, row, k):
    """Where the ISA has an MMA find a 16-bit K-major element under the 128-byte swizzle, from its operand's start."""
    plain = start + row // 8 * 1024 + row % 8 * 128 + 2 * k
    return plain ^ (plain >> 7 & 7) << 4


@pytest.mark.parametrize("lines", ["head_dim: 256", "head_dim: 64\ntiler: {q: 256, kv: 64}"])
def test_on_blackwell_each_thread_stores_p_where_the_mma_reads_it(lines, tmp_path):
    plan, found = layouts_of(f"{lines}\noperands: {{p: smem}}", tmp_path)
    assert len(found["stored"]) == plan.smem["p"].stages
    for stage, (by_thread, by_step) in enumerate(zip(found["stored"], found["read"], strict=True)):
        # A cell is row + 128 * key. A thread's n-th score becomes its n-th P.
        stored = {
            cell: address_in(found, offset)
            for cells, offsets in zip(found["held"], by_thread, strict=True)
            for cell, offset in zip(cells, offsets, strict=True)
        }
        read = [address_in(found, offset) for step in by_step for offset in step]
        starts = [found["start"] + 2 * step[0] for step in by_step]
        assert [stored[cell] for cell in range(128 * plan.tile_kv)] == read
        assert read == [canonical_address(start, row, k) for start in starts for k in range(16) for row in range(128)]
        first = plan.smem["p"].start + stage * plan.smem["p"].stride
        assert sorted(read) == list(range(first, first + plan.smem["p"].size, 2))


def stmatrix_offset(rows, thread, element):
    """Where the ISA has stmatrix.x4 put an element: in the row of its 8 x 8 matrix that one lane of the warp named."""
    step, matrix, lane = element // 8, element % 8 // 2, thread % 32
    return rows[thread - lane + 8 * matrix + lane // 4][step] + lane % 4 * 2 + element % 2


@pytest.mark.parametrize("lines", ["head_dim: 256", "head_dim: 512"])
def test_on_hopper_each_thread_stores_p_where_the_mma_reads_it(lines, tmp_path):
    plan, found = layouts_of(f"{lines}\noperands: {{p: smem}}", tmp_path, "sm90")
    assert len(found["rows"]) == plan.smem["p"].stages
    for rows, starts in zip(found["rows"], found["starts"], strict=True):
        stored = {
            cell: address_in(found, stmatrix_offset(rows, thread, element))
            for thread, cells in enumerate(found["held"])
            for element, cell in enumerate(cells)
        }
        read = [
            canonical_address(found["start"] + 2 * start, row, k)
            for start in starts
            for k in range(16)
            for row in range(64)
        ]
        assert [stored[cell] for cell in range(64 * plan.tile_kv)] == read
        assert len(set(read)) == len(read)
