"""From a wgmma accumulator to the output tensor."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32
from cutlass.cute.nvgpu import cpasync

from ..common.loaders import Box, block_map, block_pairs
from ..common.rows import aligned_piece, to_output
from ..common.tma import rows_first
from .softmax import quad_lane
from .wgmma import a_operand, store_a


@cute.jit
def store_row(values: cute.Tensor, factor: Float32, target: cute.Tensor, exists: Boolean) -> None:
    """Writes a 16-bit row. A quad trades pieces first, so that each thread stores 16 adjacent bytes."""
    groups = cute.size(values) // 2  # of 8 columns
    halves = cute.make_rmem_tensor((2, 4), target.element_type)
    for first in cutlass.range_constexpr(0, groups, 4):
        for i in cutlass.range_constexpr(min(4, groups - first)):
            halves[None, i].store(to_output(values[None, first + i].load() * factor, target.element_type))
        quad_transpose(cute.recast_tensor(halves, Uint32))
        group = first + quad_lane()
        if exists & (group < groups):
            aligned_piece(target, 8 * group, 8).store(halves.load().reshape(8))


def quad_transpose(words: cute.Tensor) -> None:
    """Word i of the quad's thread j becomes word j of thread i."""
    for bit, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
        upper = (quad_lane() & bit) != 0
        for low, high in pairs:
            received = cute.arch.shuffle_sync_bfly(Uint32(cutlass.select_(upper, words[low], words[high])), bit)
            words[low] = Uint32(cutlass.select_(upper, received, words[low]))
            words[high] = Uint32(cutlass.select_(upper, words[high], received))


@cute.jit
def store_float_row(values: cute.Tensor, factor: Float32, target: cute.Tensor, exists: Boolean) -> None:
    """Writes a 32-bit row. A quad's eight columns fill a sector as they are."""
    if exists:
        for group in cutlass.range_constexpr(cute.size(values) // 2):
            aligned_piece(target, 8 * group + 2 * quad_lane(), 2).store(values[None, group].load() * factor)


class WarpStorer(NamedTuple):
    """Stores O through SMEM, each warp its own 16 rows, so that nobody waits for the writes or for another warp."""

    atom: cute.CopyAtom
    tensor: cute.Tensor

    def store(self, values: cute.Tensor, buffers: cute.Tensor, team: Int32, where: Box) -> None:
        warp_in_team = cute.arch.warp_idx() & 3
        buffer, row = buffers[None, None, 4 * team + warp_in_team], where.row + 16 * warp_in_team
        halves = a_operand(buffer.element_type, cute.round_up(2 * cute.size(values), 16))
        halves.fill(0.0)
        for group in range(cute.size(values) // 4):  # as one vector of no whole steps, they would go through memory
            eight_columns = cute.local_tile(values, (4,), (group,)).load()
            cute.make_tensor(halves.iterator + 4 * group, 4).store(to_output(eight_columns, buffer.element_type))
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        store_a(halves, buffer)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        plane = self.tensor[None, None, where.head, where.batch]
        for smem, gmem in block_pairs(self.atom, buffer, plane, (row, 0), 16):
            cute.copy(self.atom, smem, gmem)
        cute.arch.cp_async_bulk_commit_group()


def warp_storer(tensor: cute.Tensor) -> WarpStorer:
    return WarpStorer(*block_map(cpasync.CopyBulkTensorTileS2GOp(), rows_first(tensor), 16))
