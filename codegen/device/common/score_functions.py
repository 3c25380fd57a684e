"""The functions of `softmax.score` and the softcap, on vectors of fp32."""

import cutlass.cute as cute

from .scale import LOG2_E, exp2


def score_abs(x: cute.TensorSSA) -> cute.TensorSSA:
    return cute.math.absf(x)


def score_exp(x: cute.TensorSSA) -> cute.TensorSSA:
    return exp2(x * LOG2_E)


def score_log(x: cute.TensorSSA) -> cute.TensorSSA:
    return cute.math.log(x, fastmath=True)


def score_sqrt(x: cute.TensorSSA) -> cute.TensorSSA:
    return cute.math.sqrt(x, fastmath=True)


def score_reciprocal(x: cute.TensorSSA) -> cute.TensorSSA:
    values = cute.make_rmem_tensor(x.shape, x.dtype)
    for i in range(cute.size(values)):
        values[i] = cute.arch.rcp_approx(x[i])
    return values.load()


def score_tanh(x: cute.TensorSSA) -> cute.TensorSSA:
    """Where the error of `hardware_tanh` might be multiplied by too much."""
    return 1.0 - 2.0 * score_reciprocal(exp2(x * (2 * LOG2_E)) + 1.0)


def hardware_tanh(x: cute.TensorSSA) -> cute.TensorSSA:
    """One instruction. The PTX ISA promises a relative error of 2^-11, and Hopper's measures below 2^-16."""
    return cute.math.tanh(x, fastmath=True)


def score_min(x: cute.TensorSSA, y: cute.TensorSSA) -> cute.TensorSSA:
    return cute.math.min(x, y, propagate_nan=True)


def score_max(x: cute.TensorSSA, y: cute.TensorSSA) -> cute.TensorSSA:
    return cute.math.max(x, y, propagate_nan=True)


def score_sign(x: cute.TensorSSA) -> cute.TensorSSA:
    """For derivatives. It is 0 at 0, so that a tie of min or max is shared evenly, as in torch."""
    one = cute.full_like(x, 1.0)
    return cute.where(x > 0.0, one, cute.where(x < 0.0, -one, 0.0))
