"""A bf16 Q as fp16, to which FP8 widens in one instruction and not in four."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..common.order import choose, clamp
from .softmax import multiply_rows, quad_reduce


def q_to_fp16(q: cute.Tensor) -> list[Float32]:
    """Converts an A operand that holds bf16's bits. Returns the power of two by which each row was divided.

    That puts a row's largest value between 2^-4 and 2^12, so it is 1 for usual rows. None then moves by more than 2^-21
    of the largest.
    """
    words, factors = cute.recast_tensor(q, Uint32), []
    for r in range(2):
        own, peaks = range(r, cute.size(words), 2), Uint32(0)
        for i in own:
            peaks = pair_maxima(peaks, words[i] & 0x7FFF7FFF)
        peak = quad_reduce(Int32(cutlass.max(peaks & 0xFFFF, peaks >> 16)), cutlass.max)
        shift = choose(peak == 0, 0, clamp(((peak >> 7) - 127 + 4) & -16, -112, 112))
        for i in own:
            low, high = (
                bits.bitcast(Float32) * power_of_two(-shift) for bits in (words[i] << 16, words[i] >> 16 << 16)
            )
            words[i] = cute.arch.inline_ptx(
                "cvt.rn.f16x2.f32 {$w0}, {$r1}, {$r0};", write_only_types=[Uint32], read_only_args=[low, high]
            )
        factors.append(power_of_two(shift))
    return factors


@cute.jit
def restore_products(scores: cute.Tensor, factors: list[Float32]) -> None:
    """Undoes that division."""
    if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
        multiply_rows(scores, factors)


def pair_maxima(first: Uint32, second: Uint32) -> Uint32:
    ptx = "max.u16x2 {$w0}, {$r0}, {$r1};"
    return cute.arch.inline_ptx(ptx, write_only_types=[Uint32], read_only_args=[first, second], has_side_effects=False)


def power_of_two(exponent: Int32) -> Float32:
    return Int32((127 + exponent) << 23).bitcast(Float32)
