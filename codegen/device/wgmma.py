"""Hopper's warpgroup MMA: 64 rows at a time, with the accumulator in registers."""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warp, warpgroup


def make_wgmma(dtype: type, columns: int, a_source: warpgroup.OperandSource, b_major: OperandMajorMode) -> cute.TiledMma:
    operation = warpgroup.MmaF16BF16Op(dtype, Float32, (64, columns, 16), a_source, OperandMajorMode.K, b_major)
    return cute.make_tiled_mma(operation)


def accumulator(mma: cute.TiledMma) -> cute.Tensor:
    return cute.make_rmem_tensor(mma.partition_shape_C(mma.shape_mnk[:2]), Float32)


def a_in_registers(mma: cute.TiledMma, depth: int) -> cute.Tensor:
    return cute.make_rmem_tensor(mma.partition_shape_A((64, depth)), mma.op.a_dtype)


def a_in_smem(mma: cute.TiledMma, tiles: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_A(mma.get_slice(0).partition_A(tiles))


def b_in_smem(mma: cute.TiledMma, tiles: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_B(mma.get_slice(0).partition_B(tiles))


def start_gemm(mma: cute.TiledMma, c: cute.Tensor, a: cute.Tensor, b: cute.Tensor, depth: int, add: Boolean) -> None:
    """Starts c = a b, or c += a b, as one group for `warpgroup.wait_group`."""
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for k in range(depth // 16):
        atom.set(warpgroup.Field.ACCUMULATE, True if k else add)
        cute.gemm(atom, c, a[None, None, k], b[None, None, k], c)
    warpgroup.commit_group()


def warpgroup_thread() -> Int32:
    return cute.arch.thread_idx()[0] & 127


def load_a(mma: cute.TiledMma, tile: cute.Tensor, fragment: cute.Tensor) -> None:
    """Reads an A operand from SMEM into registers."""
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), fragment.element_type)
    thread = cute.make_tiled_copy_A(atom, mma).get_slice(warpgroup_thread())
    source, target = thread.partition_S(tile), thread.retile(fragment)
    for k in range(cute.size(target, mode=[2])):
        cute.copy(atom, source[None, None, k], target[None, None, k])


def store_a(mma: cute.TiledMma, fragment: cute.Tensor, tile: cute.Tensor) -> None:
    """Writes an A operand from registers to SMEM, where the tensor cores may read it after the next barrier."""
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), fragment.element_type)
    thread = cute.make_tiled_copy_A(atom, mma).get_slice(warpgroup_thread())
    source, target = thread.retile(fragment), thread.partition_D(tile)
    for k in range(cute.size(source, mode=[2])):
        cute.copy(atom, source[None, None, k], target[None, None, k])
    cute.arch.fence_view_async_shared()


def narrow(values: cute.Tensor, fragment: cute.Tensor) -> None:
    """Rounds an accumulator into an A operand. A thread holds the same elements of both, in the same order."""
    source, target = (cute.make_tensor(t.iterator, (8, cute.size(values) // 8)) for t in (values, fragment))
    for k in range(source.shape[1]):
        target[None, k].store(source[None, k].load().to(fragment.element_type))


def take_turn(team: Int32) -> None:
    """Waits until the warpgroup before this one has started its GEMMs."""
    cute.arch.barrier(barrier_id=1 + team, number_of_threads=256)


def give_turn(team: Int32) -> None:
    cute.arch.barrier_arrive(barrier_id=1 + team, number_of_threads=256)
