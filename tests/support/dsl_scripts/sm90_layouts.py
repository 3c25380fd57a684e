"""Writes layouts.json: the offsets at which a generated sm_90a module stores P, and at which its wgmmas start."""

import json
import sys
from pathlib import Path

from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fmhagen.runtime.store import trace

module = trace.import_file(sys.argv[1])
found = {}


def rows_given_to_stmatrix(tile, thread):
    module.warpgroup_thread = lambda: thread
    return [module.matrix_row(tile, step).iterator for step in range(module.TILE_KV // 16)]


def cells_of_scores(thread):
    """Row + 64 * key for each element of the thread's accumulator."""
    shape, major = (64, module.TILE_KV), OperandMajorMode.K
    qk = warpgroup.MmaF16BF16Op(module.DTYPE, Float32, (*shape, 16), warpgroup.OperandSource.SMEM, major, major)
    cells = cute.make_tiled_mma(qk).get_slice(thread).partition_C(cute.make_tensor(0, cute.make_layout(shape)))
    return [cells.iterator + cells.layout(i) for i in range(cute.size(cells))]


def record():
    sP = module.shared_storage().sP
    swizzle, counting = sP.iterator.type.swizzle_type, cute.make_tensor(0, sP.layout)
    tiles = [counting[None, None, stage] for stage in range(cute.size(sP, mode=[2]))]
    found["swizzle"] = [swizzle.num_bits, swizzle.num_base, swizzle.num_shift]
    found["start"] = module.SMEM_P
    found["held"] = [cells_of_scores(thread) for thread in range(128)]
    found["rows"] = [[rows_given_to_stmatrix(tile, thread) for thread in range(128)] for tile in tiles]
    found["starts"] = [
        [tile.iterator + 8 * module.step_offset(tile, step) for step in range(module.TILE_KV // 16)] for tile in tiles
    ]


@cute.kernel
def probe():
    record()


@cute.jit
def launch(stream):
    probe().launch(grid=(1, 1, 1), block=(128, 1, 1), stream=stream)


if __name__ == "__main__":
    trace.export(launch, [cute.runtime.make_fake_stream()])
    Path("layouts.json").write_text(json.dumps(found))
