"""What small kernels note of the labels and of a mask tensor, block by block, so that a thread can judge a tile."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common.jobs import divide, parts_of
from ..common.order import choose
from .bounds import Bounds

SEEN = 1  # a block has a key that is seen
UNEVEN = 2  # and one that is hidden, or whose bias is not 0
HIDING_BIAS = -2.1e38  # in base 2, a logit below this is beyond any row's maximum


def follow_previous_kernel() -> None:
    """For a small kernel that starts early (programmatic dependent launch), and lets the next one do so."""
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()


def warp_in_grid() -> Int32:
    """With eight warps a CTA."""
    return 8 * cute.arch.block_idx()[0] + cute.arch.warp_idx()


@cute.jit
def bound_block(labels: cute.Tensor, mBounds: cute.Tensor) -> None:
    """A warp notes the least and the greatest of 32 labels. `mBounds` is (batch, block, 2)."""
    batch, block = divide(warp_in_grid(), mBounds.shape[1])
    if batch < mBounds.shape[0]:
        label = labels[batch, cutlass.min(32 * block + cute.arch.lane_idx(), labels.shape[1] - 1)]
        mBounds[batch, block, 0] = cute.arch.warp_redux_sync(label, "min")
        mBounds[batch, block, 1] = cute.arch.warp_redux_sync(label, "max")


def label_bounds(mBounds: cute.Tensor, batch: Int32, places: Bounds, most: int) -> Bounds:
    """Those of the labels at up to `most` places."""
    blocks = [cutlass.min((places.low >> 5) + i, places.high >> 5) for i in range(most // 32 + 1)]
    lows, highs = ([mBounds[batch, block, end] for block in blocks] for end in (0, 1))
    return Bounds(cutlass.min(*lows), cutlass.max(*highs))


def as_bytes(mask: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(cute.make_ptr(cutlass.Uint8, mask.iterator.toint(), mask.memspace), mask.layout)


def shared_at(tensor: cute.Tensor, *place: Int32 | None) -> cute.Tensor:
    """A dimension of 1 serves every index, and one past the end of any reads its last."""
    sizes = zip(place, tensor.shape, strict=True)
    return tensor[tuple(None if index is None else cutlass.min(index, Int32(size) - 1) for index, size in sizes)]


def summary_warps(mSummary: cute.Tensor) -> Int32:
    return Int32(cute.size(mSummary.shape[:3])) * parts_of(mSummary.shape[3], 4)


def summary_place(mSummary: cute.Tensor) -> tuple[Int32, Int32, Int32, Int32]:
    """`mSummary` has a word for each 64 rows and 32 keys. These are the batch, head and block of a warp's four."""
    rest, quarter = divide(warp_in_grid(), parts_of(mSummary.shape[3], 4))
    rest, block = divide(rest, mSummary.shape[2])
    return *divide(rest, mSummary.shape[1]), block, 4 * quarter


def mask_values(plane: cute.Tensor, row: Int32, word: Int32) -> list[cutlass.Numeric]:
    """This lane's, of a row's next 128."""
    return [shared_at(plane, row, 32 * (word + i) + cute.arch.lane_idx()) for i in range(4)]


@cute.jit
def note_blocks(line: cute.Tensor, word: Int32, notes: list[Int32]) -> None:
    for i in cutlass.range_constexpr(4):
        merged = cute.arch.warp_redux_sync(notes[i], "or")
        if word + i < cute.size(line):
            line[word + i] = merged


@cute.jit
def pack_blocks(mask: cute.Tensor, mSummary: cute.Tensor, mBits: cute.Tensor) -> None:
    """Of a boolean mask. `mBits` is (batch, head, 32 keys, row), so that a warp's rows are side by side."""
    (batch, head, block, word), lane = summary_place(mSummary), cute.arch.lane_idx()
    if batch < mSummary.shape[0]:
        notes, rows = [Int32(0)] * 4, Int32(mask.shape[2])
        for first in cutlass.range(64 * block, cutlass.min(64 * block + 64, rows), 32, unroll=1):
            bits = [Int32(0)] * 4
            for eight in cutlass.range(0, cutlass.min(rows - first, 32), 8, unroll=1):
                lines = [mask_values(mask[batch, head, None, None], first + eight + i, word) for i in range(8)]
                for i in cutlass.range_constexpr(8):
                    votes = [Int32(cute.arch.vote_ballot_sync(value != 0)) for value in lines[i]]
                    bits = [choose(lane == eight + i, votes[j], bits[j]) for j in range(4)]
            for j in cutlass.range_constexpr(4):
                exists = (first + lane < rows) & (word + j < mBits.shape[2])
                notes[j] |= choose(exists, choose(bits[j] != 0, SEEN, 0) | choose(bits[j] != -1, UNEVEN, 0), 0)
                if exists:
                    mBits[batch, head, word + j, first + lane] = bits[j]
        note_blocks(mSummary[batch, head, block, None], word, notes)


def bias_notes(plane: cute.Tensor, first: Int32, rows: int, word: Int32) -> list[Int32]:
    """NaN counts as seen, and as uneven."""
    notes = [Int32(0)] * 4
    for row in range(rows):
        for i, value in enumerate(map(Float32, mask_values(plane, first + row, word))):
            notes[i] |= choose(value <= HIDING_BIAS, 0, SEEN) | choose(value == 0.0, 0, UNEVEN)
    return notes


@cute.jit
def sample_blocks(bias: cute.Tensor, mSummary: cute.Tensor) -> None:
    """Of a bias. It reads on only while that could change the notes, so a dense one costs a row in 64."""
    batch, head, block, word = summary_place(mSummary)
    if batch < mSummary.shape[0]:
        plane, row = bias[batch, head, None, None], 64 * block
        notes, end = bias_notes(plane, row, 1, word), cutlass.min(row + 64, Int32(bias.shape[2]))
        while (row < end) & cute.arch.vote_all_sync(notes[0] & notes[1] & notes[2] & notes[3] != SEEN | UNEVEN):
            more = bias_notes(plane, row, 8, word)
            notes, row = [notes[i] | more[i] for i in range(4)], row + 8
        note_blocks(mSummary[batch, head, block, None], word, notes)


@cute.jit
def tile_notes(
    mSummary: cute.Tensor, batch: Int32, heads: Bounds, tokens: Bounds, key: Int32, keys: cutlass.Constexpr[int]
) -> Int32:
    """Those of all blocks that a tile touches."""
    notes, last = Int32(0), Int32(mSummary.shape[1] - 1)
    for head in cutlass.range(cutlass.min(heads.low, last), cutlass.min(heads.high, last) + 1, unroll=1):
        for block in cutlass.range(tokens.low >> 6, (tokens.high >> 6) + 1, unroll=1):
            for word in cutlass.range_constexpr(keys // 32):
                notes |= shared_at(mSummary, batch, head, block, (key >> 5) + word)
    return notes
