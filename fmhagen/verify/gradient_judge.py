"""What it means for a gradient to be right."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fmhagen.runtime.interface import Interface
from fmhagen.verify import judge
from fmhagen.verify.autograd import Terms, Upstream, gradients
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.judge import SCORE_DIMS, VECTOR_DIMS, largest, rounding_step

RELATIVE_L2 = {torch.bfloat16: 8e-3, torch.float16: 2e-3}
CANCELS = 0.5  # a gradient below this share of its terms' root sum of squares is judged against that
REACH = 3  # of one sum of terms with random signs, in the same unit
FEW = 16  # scores


@dataclass(frozen=True)
class Gradient:
    """The float64 gradient of one input, and how far from it a kernel may be."""

    values: Tensor
    live: Tensor | None  # the vectors or elements that have any terms; the others must be exactly 0
    size: float  # what the L2 error is relative to
    extent: float  # the largest element, or the largest that its terms make likely
    relative_l2: float
    largest_error: float
    underflow: float  # what its type cannot hold
    doubt: Tensor | None = None  # what logits at ReLU's corner may or may not add

    @classmethod
    def of(
        cls,
        values: Tensor,
        plain: Tensor,
        squares: Tensor,
        live: Tensor | None,
        dtype: torch.dtype,
        of_scores: bool = False,
    ) -> Self:
        size, peak = float(values.norm()), largest(values)
        terms, largest_terms = math.sqrt(squares[..., 0].sum()), math.sqrt(largest(squares[..., 1]))
        if live is None or (of_scores and int(live.sum()) < FEW):  # a few numbers, any of which may be small by chance
            size, peak = max(size, REACH * terms), max(peak, REACH * largest_terms)
        elif size < CANCELS * terms:
            size, peak = terms, max(peak, largest_terms)
        elif of_scores:  # the largest error is in the row with the largest terms, which may cancel
            peak = max(peak, largest_terms)
        stored = torch.finfo(plain.dtype)
        underflow = stored.smallest_normal * stored.eps / 2
        largest_error = 3 * largest(plain - values) + rounding_step(peak, dtype)
        return cls(values, live, size, max(peak, largest_terms), RELATIVE_L2[dtype], largest_error, underflow)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        """With its rows or keys put elsewhere. New ones must be 0."""
        if self.live is None:
            return self
        doubt = None if self.doubt is None else move(self.doubt)
        return replace(self, values=move(self.values), live=move(self.live), doubt=doubt)

    def judge(self, name: str, found: Tensor) -> tuple[float, str | None]:
        """The relative L2 error, and any miss."""
        if found.shape != self.values.shape:
            return 0.0, f"{name} has shape {tuple(found.shape)}, not {tuple(self.values.shape)}"
        error = (
            (found - self.values).abs_().sub_(self.underflow + (0 if self.doubt is None else self.doubt)).clamp_(min=0)
        )
        norm, worst = float(error.norm()), largest(error)
        relative = norm / self.size if self.size else (math.inf if norm else 0.0)
        box = functools.partial(judge.box, names=SCORE_DIMS if name == "d_attn_mask" else VECTOR_DIMS)
        if not math.isfinite(norm):
            return math.inf, f"{name} is NaN or infinite {box(~found.isfinite())}"
        if self.live is not None and (wrong := (found != 0) & ~self.live).any():
            return relative, f"{name} is not 0 where no query sees a key, {box(wrong)}"
        if relative > self.relative_l2:
            where = box(error > min(self.largest_error, worst / 2))
            return relative, f"{name} has relative error {relative:.2e}, over {self.relative_l2:.0e}, worst {where}"
        if worst > self.largest_error:
            where = box(error > self.largest_error)
            return relative, f"{name} is off by up to {worst:.2e}, over {self.largest_error:.2e}, {where}"
        return relative, None


def expected_gradients(
    inputs: Inputs, upstream: Upstream, interface: Interface, scale: float, bias: bool = False
) -> tuple[dict[str, Gradient], Tensor]:
    """By the name of the input, shaped as in `Inputs`. Also each row's largest weight."""
    terms, dtype = Terms.zeros(inputs, bias), inputs.q.dtype
    exact = gradients(inputs, upstream, interface, scale, terms=terms, bias=bias)
    plain = gradients(inputs, upstream, interface, scale, dtype, bias=bias)
    expected = {
        name: Gradient.of(values, plain[name], terms.squares[name], terms.live.get(name), dtype, name == "attn_mask")
        for name, values in exact.items()
    }
    return expected | {name: replace(expected[name], doubt=each) for name, each in terms.doubt.items()}, terms.peak
