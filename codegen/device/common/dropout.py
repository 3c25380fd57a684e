"""Dropout. Each query and each key has an odd word, and a weight is kept if their product is large enough.

Both passes thus find the same mask, whichever weights a thread holds, at one multiplication for each. A position's word
is a hash of its block of 16, times a power of a constant. runtime/call/dropout.py has the same in PyTorch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

LEVEL_BITS = 15  # of the probability
QUERY_STEP = 0x2C9277B5
KEY_STEP = 0x5F356495


def scrambled(word: Uint32) -> Uint32:
    """The hash known as lowbias32. The DSL shifts what comes from a `divmod` with its sign, even as a Uint32."""
    word = (word ^ ((word >> 16) & 0xFFFF)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * Uint32(0x846CA68B)
    return word ^ (word >> 16)


def block_word(seed: Uint32, block: Int32) -> Uint32:
    return scrambled(seed + Uint32(block) * 0x61C88647) | 1


def word_power(base: int, exponent: Int32, bits: Sequence[int] = range(4)) -> Uint32:
    """Of the exponent, only these `bits` are read."""
    word = Uint32(1)
    for bit in bits:
        word *= Uint32(cutlass.select_(exponent & (1 << bit) != 0, Uint32(pow(base, 1 << bit, 2**32)), Uint32(1)))
    return word


def draw_along(lines: Sequence[Uint32], seed: Uint32, step: int, first: Int32, count: int) -> list[Uint32]:
    """For `count` positions from `first`, which is a multiple of 16.

    One line is a thread's own. Two are its rows of a wgmma accumulator, and the draws come in that order.
    """
    draws = []
    if len(lines) == 1:
        places = [(0, column) for column in range(16)]
    else:
        places = [(r, pair + i) for pair in (0, 8) for r in (0, 1) for i in (0, 1)]
        lines = [line * word_power(step, 2 * cute.arch.lane_idx(), bits=(1, 2)) for line in lines]
    for block in range(count // 16):
        word = block_word(seed, (first >> 4) + block)
        corners = [line * word for line in lines]
        draws += [corners[r] * Uint32(pow(step, column, 2**32)) for r, column in places]
    return draws


class Dropout(NamedTuple):
    level: Uint32  # the probability, in units of 2^-LEVEL_BITS
    query_seed: Uint32
    key_seed: Uint32

    def factor(self) -> Float32:
        """For the weights that are kept. It is 0 if none is."""
        kept = Float32(Int32((1 << LEVEL_BITS) - self.level)) * 2.0**-LEVEL_BITS
        return Float32(cutlass.select_(kept > 0.0, cute.arch.rcp_approx(kept), 0.0))

    def partial_factor(self, row_sum: Float32) -> Float32:
        """For an O that is not divided by its sum. A weight that was NaN and is dropped must still show in it."""
        return self.factor() + 0.0 * row_sum

    def head_seed(self, batch: Int32, head: Int32) -> Uint32:
        return scrambled(scrambled(self.query_seed + Uint32(batch)) + Uint32(head))

    def query_word(self, batch: Int32, head: Int32, token: Int32) -> Uint32:
        return block_word(self.head_seed(batch, head), token >> 4) * word_power(QUERY_STEP, token)

    def key_word(self, key: Int32) -> Uint32:
        return block_word(self.key_seed, key >> 4) * word_power(KEY_STEP, key)

    def along_keys(self, queries: Sequence[Uint32], first_key: Int32, count: int) -> list[Uint32]:
        return draw_along(queries, self.key_seed, KEY_STEP, first_key, count)

    def along_queries(
        self, keys: Sequence[Uint32], batch: Int32, head: Int32, first: Int32, count: int
    ) -> list[Uint32]:
        return draw_along(keys, self.head_seed(batch, head), QUERY_STEP, first, count)

    def factors(self, draws: Sequence[Uint32]) -> cute.TensorSSA:
        """0 for each weight that is dropped."""
        values, least, factor = cute.make_rmem_tensor(len(draws), Float32), self.level << 32 - LEVEL_BITS, self.factor()
        for i, draw in enumerate(draws):
            values[i] = Float32(cutlass.select_(draw >= least, factor, 0.0))
        return values.load()

    def clear_dropped(self, weights: cute.Tensor, draws: Sequence[Uint32]) -> None:
        """In 16-bit weights, which have no room for the factor: a row's O takes it in the end."""
        pairs = cute.recast_tensor(cute.make_tensor(weights.iterator, len(draws)), Uint32)
        clear = (
            "{ .reg .pred p, q; setp.lt.u32 p, {$r1}, {$r3}; setp.lt.u32 q, {$r2}, {$r3}; mov.b32 {$w0}, {$r0}; "
            "@p and.b32 {$w0}, {$w0}, 0xFFFF0000; @q and.b32 {$w0}, {$w0}, 0xFFFF; }"
        )
        for i in range(cute.size(pairs)):
            words = [pairs[i], draws[2 * i], draws[2 * i + 1], self.level << 32 - LEVEL_BITS]
            pairs[i] = cute.arch.inline_ptx(
                clear, write_only_types=[Uint32], read_only_args=words, has_side_effects=False
            )


def read_dropout(state: cute.Tensor) -> Dropout:
    """Each of its two numbers has the level in its upper half, and a seed in its lower."""
    return Dropout(Uint32(state[0] >> 32), Uint32(state[0]), Uint32(state[1]))
