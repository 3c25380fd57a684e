"""A warp's 16 rows on their way out through SMEM, 64 columns at a time. It waits for no other warp, nor for a write."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import cpasync

from ..common.loaders import block_map, block_pairs
from ..common.rows import Place, aligned_piece, row_at
from ..common.tma import rows_first
from ..sm90.wgmma import store_a
from .sums import columns_in
from .weights import pack_pairs


def stage_piece(words: cute.Tensor, buffers: cute.Tensor, index: int) -> cute.Tensor:
    """Fills one of the warp's two buffers, in turn, and returns it. The caller commits one group of copies for each."""
    buffer = buffers[None, None, 2 * (cute.arch.warp_idx() & 7) + index % 2]
    cute.arch.cp_async_bulk_wait_group(min(index, 1), read=True)
    cute.arch.sync_warp()
    store_a(cute.recast_tensor(words, buffer.element_type), buffer)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()
    return buffer


class GradientStorer(NamedTuple):
    atom: cute.CopyAtom
    tensor: cute.Tensor
    plain: cute.Tensor

    def store(
        self, values: cute.Tensor, factor: Float32, buffers: cute.Tensor, first: Place, rows: Int32, column: Int32 = 0
    ) -> None:
        """Writes the warp's leading `rows` of an accumulator, from `first` and `column` on, as far as the head goes."""
        for index, start in enumerate(range(0, 2 * cute.size(values), 64)):
            own = columns_in(values, start, min(64, 2 * cute.size(values) - start))
            scaled = cute.make_rmem_tensor(32, Float32)
            scaled.fill(0.0)
            cute.make_tensor(scaled.iterator, own.shape).store(own.load() * factor)
            piece = stage_piece(pack_pairs(scaled, buffers.element_type), buffers, index)
            self.copy_piece(piece, first, rows, column + start)

    @cute.jit
    def copy_piece(self, piece: cute.Tensor, first: Place, rows: Int32, column: Int32) -> None:
        """TMA would run on into the next sequence, so the lanes copy a piece in which a sequence ends."""
        if rows >= 16:
            plane = self.tensor[None, None, first.head, first.batch]
            for smem, gmem in block_pairs(self.atom, piece, plane, (first.token, column), 16):
                cute.copy(self.atom, smem, gmem)
        else:
            for index in cutlass.range(cute.arch.lane_idx(), 8 * rows, 32, unroll=1):
                target, own = row_at(self.plain, first._replace(token=first.token + (index >> 3))), 8 * (index & 7)
                if column + own < cute.size(target):
                    source = cute.make_tensor(piece.iterator + cute.assume(8 * index, 8), 8)
                    aligned_piece(target, column + own, 8).store(source.load())
        cute.arch.cp_async_bulk_commit_group()


def gradient_storer(tensor: cute.Tensor) -> GradientStorer:
    return GradientStorer(*block_map(cpasync.CopyBulkTensorTileS2GOp(), rows_first(tensor), 16), tensor)  # type: ignore[call-arg]
