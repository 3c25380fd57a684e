"""The GEMMs of a kernel with FP8 inputs."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass.cute.nvgpu import warpgroup

from ..common.tma import columns_from
from .wgmma import descriptor, issue_wgmma, scalars, step_offset, update_in_place


def start_fp8_gemm(c: cute.Tensor, a: cute.Tensor, b: cute.Tensor, pairs: int, add: Boolean) -> None:
    """Starts c = a b', or c += a b', over `pairs` of e4m3 columns. A pair lies where a 16-bit column would."""
    count, in_smem = cute.size(c), a.memspace == cutlass.AddressSpace.smem
    a_words = [descriptor(a)] if in_smem else scalars(cute.recast_tensor(a, Int32))
    c_list = ", ".join(f"${i}" for i in range(count))
    lines = ["{ .reg .pred add; .reg .b64 a, b;", f"setp.ne.b32 add, ${count}, 0;"]
    for step in range(pairs // 16):
        lines.append(f"add.s64 b, ${count + 1}, {step_offset(b, step)};")
        if in_smem:
            lines.append(f"add.s64 a, ${count + 2}, {step_offset(a, step)};")
        a_list = "a" if in_smem else "{" + ", ".join(f"${count + 2 + 4 * step + i}" for i in range(4)) + "}"
        operation = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k32.f32.e4m3.e4m3"
        lines.append(f"{operation} {{{c_list}}}, {a_list}, b, {1 if step else 'add'}, 1, 1;")
    warpgroup.fence()
    update_in_place(c, "\n".join([*lines, "}"]), [Int32(Boolean(add)), descriptor(b), *a_words])
    warpgroup.commit_group()


def column_parts(c: cute.Tensor, columns: int) -> list[tuple[int, cute.Tensor]]:
    """Those of an accumulator, each with its first column."""
    count, starts = cute.size(c), range(0, cute.size(c), columns // 2)
    return [(2 * first, cute.make_tensor(c.iterator + first, min(columns // 2, count - first))) for first in starts]


def start_pv_in_parts(o: cute.Tensor, p: cute.Tensor, v: cute.Tensor, add: Boolean) -> None:
    """No instruction may name more registers than a thread has at launch."""
    warpgroup.fence()
    for column, part in column_parts(o, 128):
        issue_wgmma(part, p, columns_from(v, column), cute.size(v, mode=[0]), add, b_is_v=True)
    warpgroup.commit_group()
