"""Jobs that one warp draws at run time, and posts to the other roles."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from .channel import Channel, smem_at, warp_arrive
from .order import choose


def divide(index: Int32, size: Int32) -> tuple[Int32, Int32]:
    """divmod, of numbers that are not negative."""
    quotient = Int32(Uint32(index) // Uint32(size))
    return quotient, index - quotient * size


def parts_of(total: Int32, size: Int32) -> Int32:
    """The quotient, rounded up."""
    return divide(total + size - 1, size)[0]


def interleave(index: Int32, lines: Int32, depth: Int32, abreast: Int32, last_bands: Int32 = 1) -> tuple[Int32, Int32]:
    """The line and the place along it, where `lines` of `depth` are walked in bands of `abreast`.

    The `last_bands` are walked as one.
    """
    last = cutlass.max(parts_of(lines, abreast) - last_bands, 0)
    band = cutlass.min(divide(index, abreast * depth)[0], last)
    first = band * abreast
    place, line = divide(index - first * depth, choose(band == last, lines - first, abreast))
    return first + line, place


def smem_words(dtype: type, offset: int, words: int, slots: int) -> cute.Tensor:
    """A ring of small arrays, as (word, slot)."""
    return cute.make_tensor(cute.recast_ptr(smem_at(offset), dtype=dtype), cute.make_layout((words, slots)))


def post_words(channel: Channel, use: Uint32, board: cute.Tensor, words: tuple[Int32, ...]) -> None:
    channel.wait_empty(use)
    with cute.arch.elect_one():
        for i, word in enumerate(words):
            board[i, channel.slot(use)] = Int32(word)
        cute.arch.mbarrier_arrive(channel.full(use))


def read_words(channel: Channel, use: Uint32, board: cute.Tensor, count: int) -> list[Int32]:
    """They stay until the warp is `done_with` them, and to read them again is cheaper than to hold them."""
    channel.wait_full(use)
    return [cute.arch.make_warp_uniform(board[i, channel.slot(use)]) for i in range(count)]


def done_with(channel: Channel, use: Uint32) -> None:
    cute.arch.sync_warp()
    warp_arrive(channel.empty(use))
