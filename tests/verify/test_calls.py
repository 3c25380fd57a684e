"""The verifier must pass right kernels with dropout, a pooled cache or appended keys, and catch wrong ones."""

import pytest

from fmhagen.verify import verify
from tests.support.fake_masks import MaskedAttention
from tests.verify.masked_kernels import DROPS, interface_of
from tests.verify.quick import finds

POOLED = "cache: pooled"
APPENDS = "cache: pooled\nmask: {right: 0}\nappend: {rotary: halves}"
RIGHT = {"wrong_places": POOLED, "appended": APPENDS}


def kernel_of(lines, kind=MaskedAttention):
    return kind(**interface_of(f"head_dim: 32\n{lines}").model_dump()).kernel()


@pytest.mark.parametrize(("case", "lines"), RIGHT.items())
def test_a_right_kernel_passes(lines, case):
    (outcome,) = verify(kernel_of(lines), [case])
    assert outcome.checks and not outcome.misses


class NotScaledUp(MaskedAttention):
    def kept(self, weights):
        return super().kept(weights) > 0


class RotatesOneFurther(MaskedAttention):
    def rotate(self, tensor, positions):
        return super().rotate(tensor, positions + 1)


class SlotsWrapRound(MaskedAttention):
    def run(self, given, scale):
        given["cache_slots"] = given["cache_slots"] % len(given["k"])
        super().run(given, scale)


@pytest.mark.parametrize(
    ("kind", "lines", "case", "words"),
    [
        (NotScaledUp, DROPS, "any_probability", "relative error"),
        (RotatesOneFurther, APPENDS, "appended", "k does not hold"),
        (SlotsWrapRound, POOLED, "wrong_places", "wrong slots"),
    ],
)
def test_a_wrong_kernel_is_caught(kind, lines, case, words):
    assert finds(words, case, kernel_of(lines, kind))
