"""Hopper's warpgroup MMA: 64 rows at a time, with the accumulator in registers.

`issue_wgmma` writes the PTX itself. `cute.gemm` cannot take a width that is no multiple of the swizzle's, and its
assembly does not declare that it reads memory, which NVIDIA's lints report.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import warp, warpgroup

from ..common.order import choose


def accumulator(columns: int) -> cute.Tensor:
    """A thread's part of a 64-row product."""
    return cute.make_rmem_tensor(columns // 2, Float32)


def a_operand(dtype: type, depth: int) -> cute.Tensor:
    """A thread's part of a 64-row A operand, as (element, step of 16 columns)."""
    return cute.make_rmem_tensor((8, depth // 16), dtype)


def steps_from(a: cute.Tensor, column: int) -> cute.Tensor:
    return cute.make_tensor(a.iterator + column // 2, (8, a.shape[1] - column // 16))


def start_gemm(c: cute.Tensor, a: cute.Tensor, b: cute.Tensor, depth: int, add: Boolean, b_is_v: bool = False) -> None:
    """`issue_wgmma`, as one group for `warpgroup.wait_group`."""
    warpgroup.fence()
    issue_wgmma(c, a, b, depth, add, b_is_v)
    warpgroup.commit_group()


def start_gemm_down(c: cute.Tensor, a: cute.Tensor, b: cute.Tensor, depth: int, add: Boolean) -> None:
    """`start_gemm` down the rows of two SMEM tiles: c = a' b."""
    warpgroup.fence()
    issue_wgmma(c, a, b, depth, add, b_is_v=True, a_is_v=True)
    warpgroup.commit_group()


def issue_wgmma(
    c: cute.Tensor, a: cute.Tensor, b: cute.Tensor, depth: int, add: Boolean, b_is_v: bool = False, a_is_v: bool = False
) -> None:
    """Starts c = a b, or c += a b.

    `a` is an `a_operand` or an SMEM tile, and `b` an SMEM tile. A tile's depth runs along its rows like K's, or down
    its columns like V's.
    """
    count, in_smem = cute.size(c), a.memspace == cutlass.AddressSpace.smem
    a_words = [descriptor(a)] if in_smem else scalars(cute.recast_tensor(a, Int32))[: depth // 4]
    inputs = [Int32(Boolean(add)), descriptor(b), *a_words]
    kind = ptx_type(b.element_type)
    c_list = ", ".join(f"${i}" for i in range(count))
    lines = ["{ .reg .pred add; .reg .b64 a, b;", f"setp.ne.b32 add, ${count}, 0;"]
    for step in range(depth // 16):
        lines.append(f"add.s64 b, ${count + 1}, {128 * step if b_is_v else step_offset(b, step)};")
        if in_smem:
            lines.append(f"add.s64 a, ${count + 2}, {128 * step if a_is_v else step_offset(a, step)};")
        a_list = "a" if in_smem else "{" + ", ".join(f"${count + 2 + 4 * step + i}" for i in range(4)) + "}"
        flags = ", ".join(map(str, ["1" if step else "add", 1, 1, *[int(a_is_v)] * in_smem, int(b_is_v)]))
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {{{c_list}}}, {a_list}, b, {flags};"
        )
    update_in_place(c, "\n".join([*lines, "}"]), inputs)


def ptx_type(dtype: type) -> str:
    return "bf16" if dtype is cutlass.BFloat16 else "f16"


def descriptor(tile: cute.Tensor) -> Int64:
    """The matrix descriptor of a `tile_layout`: its address and the strides of its blocks and of 8 rows, in 16s."""
    address, block_stride = (tile.iterator.toint() >> 4) & 0x3FFF, 8 * cute.size(tile, mode=[0])
    return Int64(address) | (block_stride << 16 | 64 << 32 | 1 << 62)


def step_offset(tile: cute.Tensor, step: int) -> int:
    """How far a descriptor moves to reach column `16 * step`."""
    return tile.layout((0, 16 * step)) // 8


def update_in_place(values: cute.Tensor, ptx: str, inputs: list[Int32 | Int64]) -> None:
    """Runs `ptx`, whose operands are the elements of `values`, which it reads and writes, and then `inputs`."""
    count = cute.size(values)
    letters = ["l" if value.width == 64 else "r" for value in inputs]
    constraints = ",".join([*["=f"] * count, *letters, *map(str, range(count)), "~{memory}"])
    operands = [value.ir_value() for value in [*inputs, *scalars(values)]]
    result_type = ir.Type.parse(f"!llvm.struct<({', '.join(['f32'] * count)})>")
    result = llvm.inline_asm(result_type, operands, ptx, constraints, has_side_effects=True)
    for i in range(count):
        values[i] = Float32(llvm.extractvalue(Float32.mlir_type, result, [i]))


def pin(values: cute.Tensor) -> None:
    """Keeps the compiler from computing them any later than here."""
    update_in_place(values, "", [])


def scalars(tensor: cute.Tensor) -> list[cutlass.Numeric]:
    return [tensor[i] for i in range(cute.size(tensor))]


def warpgroup_thread() -> Int32:
    return cute.arch.thread_idx()[0] & 127


def matrix_row(tile: cute.Tensor, step: int) -> cute.Tensor:
    """The 8 elements whose address this thread gives to ldmatrix or stmatrix, for one step of an A operand.

    `tile` has the warpgroup's 64 rows, or only the warp's 16.
    """
    thread = warpgroup_thread()
    row, half = (thread & 15) + (thread >> 5) * 16 * (cute.size(tile, mode=[0]) > 16), (thread >> 4) & 1
    offset = tile.layout((0, 16 * step)) + 64 * row + 8 * half
    return cute.make_tensor(tile.iterator + cute.assume(offset, 8), 8)


def load_a(tile: cute.Tensor, a: cute.Tensor) -> None:
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), a.element_type)
    for step in range(min(a.shape[1], cute.size(tile, mode=[1]) // 16)):
        cute.copy(atom, matrix_row(tile, step), a[None, step])


def store_a(a: cute.Tensor, tile: cute.Tensor) -> None:
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), a.element_type)
    for step in range(a.shape[1]):
        cute.copy(atom, a[None, step], matrix_row(tile, step))


def copy_columns(source: cute.Tensor, target: cute.Tensor) -> None:
    """Fills one SMEM tile from the leading columns of another."""
    passing = a_operand(target.element_type, cute.size(target, mode=[1]))
    load_a(source, passing)
    store_a(passing, target)


def narrow(values: cute.Tensor, a: cute.Tensor) -> None:
    """Rounds an accumulator into an A operand. A thread holds the same elements of both, in the same order."""
    cute.make_tensor(a.iterator, values.shape).store(values.load().to(a.element_type))


@cute.jit
def take_turn(team: Int32, in_turns: Boolean) -> None:
    """Waits until the team before this one has started its GEMMs."""
    if in_turns:
        cute.arch.barrier(barrier_id=1 + team, number_of_threads=256)


@cute.jit
def pass_turn(team: Int32, teams: cutlass.Constexpr[int], in_turns: Boolean) -> None:
    barrier = 1 + choose(team == teams - 1, 0, team + 1)
    if in_turns:
        cute.arch.barrier_arrive(barrier_id=barrier, number_of_threads=256)


def sync_team(team: Int32) -> None:
    cute.arch.barrier(barrier_id=1 + team, number_of_threads=128)
