"""Writes layouts.json: where the DSL's own MMAs would find a generated Blackwell module's operands in SMEM."""

import json
import sys
from pathlib import Path

import cutlass
from cutlass import cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05

from fmhagen.codegen.device.common.tma import transposed
from fmhagen.runtime.store import trace

module = trace.import_file(sys.argv[1])
found = {}


def values_of(tensor):
    """All of a counting tensor, whose values are the offsets that its layout gives, in column-major order."""
    offsets = [tensor.iterator]
    for extent, stride in zip(*(cute.flatten_to_tuple(part) for part in (tensor.shape, tensor.stride)), strict=True):
        offsets = [offset + i * stride for i in range(extent) for offset in offsets]
    return offsets


def record(name, tiles, way):
    """The offsets of each step of 16 as the DSL partitions a B, and how the module's descriptor moves."""
    operand, counting = way(tiles[None, None, 0]), cute.make_tensor(0, tiles.layout)
    view, major = (
        (transposed(counting), OperandMajorMode.MN) if operand.is_transposed else (counting, OperandMajorMode.K)
    )
    shape, source = (128, cute.size(view, mode=[0]), 16), tcgen05.OperandSource.SMEM
    mma = tcgen05.MmaF16BF16Op(
        module.DTYPE, cutlass.Float32, shape, tcgen05.CtaGroup.ONE, source, OperandMajorMode.K, major
    )
    steps = cute.make_tiled_mma(mma).get_slice(0).partition_B(view)
    found[name] = {
        "offsets": [values_of(steps[None, 0, step, 0]) for step in range(cute.size(view, mode=[1]) // 16)],
        "rows": cute.size(tiles, mode=[0]),
        "moves": [operand.step, operand.block],
    }


@cute.kernel
def probe():
    shared = module.shared_storage()
    record("k", shared.sK, module.across)
    record("v", shared.sV, module.down)


@cute.jit
def launch(stream):
    probe().launch(grid=(1, 1, 1), block=(128, 1, 1), stream=stream)


if __name__ == "__main__":
    trace.export(launch, [cute.runtime.make_fake_stream()])
    Path("layouts.json").write_text(json.dumps(found))
