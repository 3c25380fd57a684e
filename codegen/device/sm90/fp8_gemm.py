"""The GEMMs of a kernel with FP8 inputs."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass.cute.nvgpu import warpgroup

from ..common.tma import columns_from
from .wgmma import descriptor, issue_wgmma, scalars, step_offset, update_in_place


def start_fp8_qk(s: cute.Tensor, q: cute.Tensor, k: cute.Tensor, pairs: int) -> None:
    """Starts s = q k' over `pairs` of e4m3 columns. They lie in SMEM and in registers as 16-bit columns do."""
    count, in_smem = cute.size(s), q.memspace == cutlass.AddressSpace.smem
    q_words = [descriptor(q)] if in_smem else scalars(cute.recast_tensor(q, Int32))
    s_list = ", ".join(f"${i}" for i in range(count))
    lines = ["{ .reg .b64 q, k;"]
    for step in range(pairs // 16):
        lines.append(f"add.s64 k, ${count}, {step_offset(k, step)};")
        if in_smem:
            lines.append(f"add.s64 q, ${count + 1}, {step_offset(q, step)};")
        q_list = "q" if in_smem else "{" + ", ".join(f"${count + 1 + 4 * step + i}" for i in range(4)) + "}"
        operation = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k32.f32.e4m3.e4m3"
        lines.append(f"{operation} {{{s_list}}}, {q_list}, k, {min(step, 1)}, 1, 1;")
    warpgroup.fence()
    update_in_place(s, "\n".join([*lines, "}"]), [descriptor(k), *q_words])
    warpgroup.commit_group()


def start_pv_in_parts(o: cute.Tensor, p: cute.Tensor, v: cute.Tensor, add: Boolean) -> None:
    """128 columns at a time: no instruction may name more registers than a thread has at launch."""
    warpgroup.fence()
    for first in range(0, cute.size(o), 64):
        part = cute.make_tensor(o.iterator + first, min(64, cute.size(o) - first))
        issue_wgmma(part, p, columns_from(v, 2 * first), cute.size(v, mode=[0]), add, b_is_v=True)
    warpgroup.commit_group()
