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


def address_in(found, offset):
    """The byte address of an offset into the module's sP, under that tensor's own swizzle."""
    bits, base, shift = found["swizzle"]
    plain = found["start"] + 2 * offset
    return plain ^ (plain >> shift & (1 << bits) - 1 << base)


def canonical_address(start, row, k):
    """Where the ISA has an MMA find a 16-bit K-major element under the 128-byte swizzle, from its operand's start."""
    plain = start + row // 8 * 1024 + row % 8 * 128 + 2 * k
    return plain ^ (plain >> 7 & 7) << 4


@pytest.mark.parametrize("lines", ["head_dim: 256\ntiler: {q: 128, kv: 80}", "head_dim: 512"])
def test_on_blackwell_the_descriptors_name_what_the_dsls_own_mmas_would_read(lines, tmp_path):
    """By the ISA's canonical layouts, before the swizzle. A descriptor counts 16 bytes, which are 8 values."""
    _, found = layouts_of(lines, tmp_path)
    for name, operand in found.items():
        (step, block), rows = operand["moves"], operand["rows"]
        for index, offsets in enumerate(operand["offsets"]):
            start, outer = 8 * (index // 4 * block + index % 4 * step), range(len(offsets) // 16)
            if name == "k":
                assert offsets == [start + n // 8 * 512 + n % 8 * 64 + k for k in range(16) for n in outer]
            else:
                assert offsets == [start + n // 64 * 64 * rows + n % 64 + 64 * k for k in range(16) for n in outer]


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
