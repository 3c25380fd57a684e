"""From a wgmma accumulator to the output tensor."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32
from cutlass.cute.nvgpu import cpasync

from .wgmma_softmax import quad_lane


@cute.jit
def store_row(values: cute.Tensor, factor: Float32, target: cute.Tensor, exists: Boolean) -> None:
    """Writes a 16-bit row. A quad trades pieces first, so that each thread stores 16 adjacent bytes."""
    groups = cute.size(values) // 2  # of 8 columns
    halves = cute.make_rmem_tensor(8, target.element_type)
    words = cute.recast_tensor(halves, Uint32)
    for first in cutlass.range_constexpr(0, groups, 4):
        for i in cutlass.range_constexpr(min(4, groups - first)):
            pair = values[None, first + i].load() * factor
            cute.local_tile(halves, (2,), (i,)).store(pair.to(target.element_type))
        quad_transpose(words)
        group = first + quad_lane()
        if exists & (8 * group < cute.size(target)):
            cute.autovec_copy(halves, aligned_piece(target, 8 * group, 8))


def quad_transpose(words: cute.Tensor) -> None:
    """Word i of the quad's thread j becomes word j of thread i."""
    for bit, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
        upper = (quad_lane() & bit) != 0
        for low, high in pairs:
            received = cute.arch.shuffle_sync_bfly(Uint32(cutlass.select_(upper, words[low], words[high])), bit)
            words[low] = Uint32(cutlass.select_(upper, received, words[low]))
            words[high] = Uint32(cutlass.select_(upper, words[high], received))


@cute.jit
def store_float_row(values: cute.Tensor, target: cute.Tensor, exists: Boolean) -> None:
    """Writes a 32-bit row. A quad's eight columns fill a sector as they are."""
    for group in cutlass.range_constexpr(cute.size(values) // 2):
        if exists & (8 * group < cute.size(target)):
            cute.autovec_copy(values[None, group], aligned_piece(target, 8 * group + 2 * quad_lane(), 2))


def aligned_piece(row: cute.Tensor, start: Int32, length: int) -> cute.Tensor:
    address, align = (row.iterator + start).toint(), length * row.element_type.width // 8
    return cute.make_tensor(cute.make_ptr(row.element_type, address, row.memspace, assumed_align=align), length)


def storer(tensor: cute.Tensor, columns: int) -> Loader:
    operation = cpasync.CopyBulkTensorTileS2GOp()
    return Loader(*cpasync.make_tiled_tma_atom(operation, rows_first(tensor), tile_layout(16, columns), (16, columns)))


def store_staged(mma: cute.TiledMma, tO: cute.Tensor, tma: Loader, sO: cute.Tensor, team: Int32, first_row: Int32, head: Int32, batch: Int32) -> None:
    halves = a_in_registers(mma, 2 * cute.size(tO))
    narrow(tO, halves)
    warp_in_team = cute.arch.warp_idx() & 3
    rows = cute.make_layout((16, 4), stride=(64, sO.stride[2]))
    layout = cute.append(cute.make_layout((rows.shape,), stride=(rows.stride,)), cute.get(sO.layout, [1]))
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()
    store_a(mma, halves, cute.make_tensor(sO[None, None, 4 * team].iterator, layout))
    cute.arch.sync_warp()
    smem, gmem = tma.partition(sO, head, batch)
    cute.copy(tma.atom, smem[None, 4 * team + warp_in_team], gmem[None, (first_row >> 4) + warp_in_team])
    cute.arch.cp_async_bulk_commit_group()
