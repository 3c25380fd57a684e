"""Blackwell's tensor memory and the MMAs that use it. A tile has 128 rows, one to a TMEM lane and to a thread."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.experimental.primitives import tcgen05_fence


def make_umma(dtype: type, columns: int, a_source: tcgen05.OperandSource, b_major: OperandMajorMode) -> cute.TiledMma:
    shape, group = (128, columns, 16), tcgen05.CtaGroup.ONE
    operation = tcgen05.MmaF16BF16Op(dtype, Float32, shape, group, a_source, OperandMajorMode.K, b_major)
    return cute.make_tiled_mma(operation)


def c_in_tmem(mma: cute.TiledMma, start: cute.Pointer) -> cute.Tensor:
    return cute.make_tensor(start, mma.make_fragment_C(mma.partition_shape_C(mma.shape_mnk[:2])).layout)


def a_in_tmem(mma: cute.TiledMma, start: cute.Pointer, depth: int) -> cute.Tensor:
    layout = mma.make_fragment_A(mma.partition_shape_A((128, depth))).layout
    return cute.make_tensor(cute.recast_ptr(start, dtype=mma.op.a_dtype), layout)


def a_descriptors(mma: cute.TiledMma, tiles: cute.Tensor, slot: Int32) -> cute.Tensor:
    return mma.make_fragment_A(mma.get_slice(0).partition_A(tiles))[None, None, None, slot]


def b_descriptors(mma: cute.TiledMma, tiles: cute.Tensor, slot: Int32) -> cute.Tensor:
    return mma.make_fragment_B(mma.get_slice(0).partition_B(tiles))[None, None, None, slot]


@cute.jit
def issue_gemm(
    mma: cute.TiledMma, c: cute.Tensor, a: cute.Tensor, b: cute.Tensor, start: Int32, depth: Constexpr, add: Boolean
) -> None:
    """Issues the part of c = a b, or c += a b, that covers `depth` from `start` along the inner dimension.

    B may hold just that part. Unrolled further, the loop would need more descriptors than there are uniform registers.
    """
    for i in cutlass.range(depth // 16, unroll=4):
        k = Uint32(start) // 16 + Uint32(i)
        atom = cute.make_mma_atom(mma.op)
        atom.set(tcgen05.Field.ACCUMULATE, add | (k > 0))
        cute.gemm(atom, c, a[None, None, k], b[None, None, k % cute.size(b, mode=[2])], c)


def commit(barrier: cute.Pointer) -> None:
    """One arrival, once every MMA issued so far has finished."""
    with cute.arch.elect_one():
        tcgen05.commit(barrier)


def fence_after_wait() -> None:
    """Keeps the MMAs and TMEM accesses that follow from running ahead of the barrier waits before them."""
    tcgen05_fence("after_thread_sync")


def fence_before_signal() -> None:
    """Keeps the TMEM accesses so far from falling behind the arrivals that follow."""
    tcgen05_fence("before_thread_sync")


def wait_tmem_loads() -> None:
    cute.arch.fence_view_async_tmem_load()


def wait_tmem_stores() -> None:
    cute.arch.fence_view_async_tmem_store()


def tile_row() -> Int32:
    return cute.arch.thread_idx()[0] & 127


def tmem_columns(start: cute.Pointer, columns: int) -> cute.Tensor:
    return cute.make_tensor(start, cute.make_layout((128, columns), stride=(1 << 16, 1)))


def row_copy(operation: type, tile: cute.Tensor) -> cute.TiledCopy:
    """Between a tile's rows and a warpgroup's threads, 32 columns to an instruction, or 16 if there are no more."""
    columns = tcgen05.Repetition(min(tile.shape[1], 32))
    return tcgen05.make_tmem_copy(cute.make_copy_atom(operation(columns), Float32), tile)


def load_columns(start: cute.Pointer, columns: int) -> cute.Tensor:
    """Starts to load this thread's row into registers."""
    tile, values = tmem_columns(start, columns), cute.make_rmem_tensor(columns, Float32)
    copy = row_copy(tcgen05.Ld32x32bOp, tile)
    thread = copy.get_slice(tile_row())
    source, target = thread.partition_S(tile), cute.make_tensor(values.iterator, thread.partition_D(tile).shape)
    for i in range(columns // 32):  # the lints lose track of the wait if cute.copy makes this loop
        cute.copy(copy, source[None, 0, i], target[None, 0, i])
    return values


def store_columns(values: cute.Tensor, start: cute.Pointer) -> None:
    """Starts to store this thread's row. 16-bit values go two to a column."""
    words = cute.recast_tensor(values, Float32)
    tile = tmem_columns(start, cute.size(words))
    copy = row_copy(tcgen05.St32x32bOp, tile)
    thread = copy.get_slice(tile_row())
    cute.copy(copy, cute.make_tensor(words.iterator, thread.partition_S(tile).shape), thread.partition_D(tile))
