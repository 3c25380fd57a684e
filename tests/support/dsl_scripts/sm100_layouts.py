"""Writes layouts.json: what the DSL makes of the layouts that a generated sm_100a module uses."""

import json
import sys
from pathlib import Path

import cutlass
from cutlass import cute
from cutlass.cute.nvgpu import tcgen05

from fmhagen.runtime.store import trace

module = trace.import_file(sys.argv[1])
found = {}


def values_of(tensor):
    """All of a counting tensor, whose values are the offsets that its layout gives, in column-major order."""
    offsets = [tensor.iterator]
    for extent, stride in zip(*(cute.flatten_to_tuple(part) for part in (tensor.shape, tensor.stride)), strict=True):
        offsets = [offset + i * stride for i in range(extent) for offset in offsets]
    return offsets


def record_columns():
    tmem, qk, pv = module.tmem_start(), module.qk_mma(), module.pv_mma()
    fragments = {"s": module.c_in_tmem(qk, tmem), "o": module.c_in_tmem(pv, tmem)}
    if hasattr(module, "TMEM_P"):
        fragments["p"] = module.a_in_tmem(pv, tmem, module.TILE_KV)
    found["columns"] = {name: tcgen05.find_tmem_tensor_col_offset(tensor) for name, tensor in fragments.items()}


def record_smem_p():
    shared, shape = module.shared_storage(), (128, module.TILE_KV)
    counting = shared._replace(sP=cute.make_tensor(0, shared.sP.layout))
    cells = cute.make_tensor(0, cute.make_layout(shape))
    from_tmem = module.row_copy(tcgen05.Ld32x32bOp, module.tmem_columns(module.tmem_start(), module.TILE_KV))
    by_mma = module.pv_mma().get_slice(0).partition_A(counting.sP)
    swizzle = shared.sP.iterator.type.swizzle_type
    found["swizzle"] = [swizzle.num_bits, swizzle.num_base, swizzle.num_shift]
    found["start"] = module.SMEM_P
    found["held"] = [values_of(from_tmem.get_slice(thread).partition_D(cells)) for thread in range(128)]
    found["stored"] = [
        [
            [
                x
                for part in range(module.P_PARTS)
                for x in values_of(module.p_destination(counting, stage, thread, part))
            ]
            for thread in range(128)
        ]
        for stage in range(module.P_STAGES)
    ]
    found["read"] = [
        [values_of(by_mma[None, 0, step, stage]) for step in range(module.TILE_KV // 16)]
        for stage in range(module.P_STAGES)
    ]


@cute.kernel
def probe():
    record_columns()
    if cutlass.const_expr(hasattr(module, "SMEM_P")):
        record_smem_p()


@cute.jit
def launch(stream):
    probe().launch(grid=(1, 1, 1), block=(128, 1, 1), stream=stream)


if __name__ == "__main__":
    trace.export(launch, [cute.runtime.make_fake_stream()])
    Path("layouts.json").write_text(json.dumps(found))
