"""What it means for a result to be right."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from fmhagen.runtime.interface import Interface
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.reference import attention, peaks

RELATIVE_L2 = {torch.bfloat16: 5e-3, torch.float16: 1e-3}
LSE_ERROR = 1e-3
# From about 2,000 up, 1e-3 is finer than fp32 arithmetic. Only the cases of extreme logits get there.
LSE_ROUNDING = 4 * torch.finfo(torch.float32).eps
# The FP8 tensor cores drop what lies further than this below the largest term of a sum.
FP8_TRUNCATION = 2**-13
# How far below and above a fixed maximum a row's largest logit may be.
REACH = {torch.bfloat16: (-60, 60), torch.float16: (-6, 11)}
VECTOR_DIMS, SCORE_DIMS = ("batch", "row", "head", "column"), ("batch", "head", "row", "key")


@dataclass(frozen=True)
class Expected:
    """The float64 answer for some inputs, and how far from it a kernel may be."""

    out: torch.Tensor
    lse: torch.Tensor
    relative_l2: float
    largest_error: float
    lost: torch.Tensor | None = None  # the rows that no kernel with this offset could get right. Their `out` is 0
    underflow: float | None = None  # of pointwise weights: the error from those that their type cannot hold
    truncation: torch.Tensor | float = 0.0  # how much further each LSE may be off under an FP8 Q K'

    @classmethod
    def of(cls, inputs: Inputs, interface: Interface, scale: float | None = None) -> Self:
        scale, dtype = interface.head_dim_qk**-0.5 if scale is None else scale, inputs.q.dtype
        out, lse = attention(inputs, interface, scale)
        plain, _ = attention(inputs, interface, scale, dtype)
        lost = None if interface.offset is None else _lost_rows(inputs, interface, scale, out)
        if lost is not None:
            out, plain = out.masked_fill(lost, 0), plain.masked_fill(lost, 0)
        largest_error = 2 * largest(plain - out) + rounding_step(largest(out), dtype)
        underflow = _underflow(inputs) if interface.pointwise else None
        expected = cls(out, lse, RELATIVE_L2[dtype], largest_error, lost, underflow)
        return expected._in_fp8(inputs, interface, scale) if interface.q_dtype else expected

    def _in_fp8(self, inputs: Inputs, interface: Interface, scale: float) -> Self:
        coarse, _ = attention(inputs, interface, scale, fp8_weights=True)
        drift = FP8_TRUNCATION * math.sqrt(interface.head_dim_qk)
        drifted = self.lse if inputs.exact else attention(inputs, interface, scale, drift=drift)[1]
        return replace(self.with_fp8_weights(coarse), truncation=(drifted - self.lse).abs())

    def with_fp8_weights(self, coarse: torch.Tensor) -> Self:
        """Twice the error of the output whose P is FP8, where 16 bits allow less. That is 0 for equal weights."""
        return replace(
            self,
            relative_l2=max(self.relative_l2, 2 * self.relative_error(coarse)),
            largest_error=max(self.largest_error, 2 * largest(self.error(coarse))),
        )

    def error(self, out: torch.Tensor) -> torch.Tensor:
        error = (out - self.out).abs_().sub_(self.underflow or 0).clamp_(min=0)
        return error if self.lost is None else error.masked_fill_(self.lost, 0)

    def relative_error(self, out: torch.Tensor) -> float:
        error, size = float(self.error(out).norm()), float(self.out.norm())
        return error / size if size else (math.inf if error else 0.0)

    def misses(self, out: torch.Tensor, lse: torch.Tensor | None = None) -> Iterator[str]:
        """Each way in which the result is wrong."""
        if self.lost is not None:
            out, lse = out.masked_fill(self.lost, 0), lse if lse is None else self.lse.where(self.lost[..., 0].mT, lse)
        error = self.error(out)
        dead = (self.out == 0).all(3, keepdim=True) if self.underflow is None else self.lse.isneginf().mT.unsqueeze(3)
        if not out.isfinite().all():
            yield f"out is NaN or infinite {box(~out.isfinite())}"
        elif (relative := self.relative_error(out)) > self.relative_l2:
            worst = error > min(self.largest_error, largest(error) / 2)
            yield f"out has relative error {relative:.2e}, over {self.relative_l2:.1e}, worst {box(worst)}"
        elif (wrong := error > self.largest_error).any():
            yield f"out is off by up to {largest(error):.2e}, over {self.largest_error:.2e}, {box(wrong)}"
        elif (wrong := (out != 0) & dead).any():
            yield f"out is not 0 in rows that see no key, {box(wrong)}"
        if lse is not None:
            allowed = (self.lse.abs() * LSE_ROUNDING).clamp(min=LSE_ERROR) + self.truncation
            right = torch.where(self.lse.isneginf(), lse.isneginf(), (lse - self.lse).abs() <= allowed)
            if not right.all():
                found, wanted = float(lse[~right][0]), float(self.lse[~right][0])
                yield f"lse is {found:.8g}, not {wanted:.8g}, and wrong {box(~right.transpose(1, 2))}"


def _lost_rows(inputs: Inputs, interface: Interface, scale: float, out: torch.Tensor) -> torch.Tensor:
    """Those out of a fixed maximum's reach, or in which a pointwise weight or the output is near overflow."""
    peak, dtype = peaks(inputs, interface, scale).unsqueeze(3) - (interface.offset or 0), inputs.q.dtype
    if not interface.pointwise:
        return peak.isfinite() & ((peak < REACH[dtype][0]) | (peak > REACH[dtype][1]))
    most = 0.98 * torch.finfo(dtype).max
    return (out.abs() > most).any(3, keepdim=True) | ((peak > most) & (interface.function == "relu"))


def _underflow(inputs: Inputs) -> float:
    """Each weight, and then the output, may be off by half of its type's least step. In bf16 that may be flushed."""
    limits = torch.finfo(inputs.q.dtype)
    least = limits.smallest_normal * (limits.eps / 2 if inputs.q.dtype == torch.float16 else 1)
    return least * (1 + largest(torch.linalg.vector_norm(inputs.v, dim=1, dtype=torch.float32)))


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude. Plain PyTorch overflows on extreme logits, and then it sets no bound."""
    found = float(torch.linalg.vector_norm(tensor, math.inf)) if tensor.numel() else 0.0
    return math.inf if math.isnan(found) else found


def rounding_step(at: float, dtype: torch.dtype) -> float:
    return math.ldexp(torch.finfo(dtype).eps, math.frexp(at)[1] - 1)


def box(wrong: torch.Tensor, names: Sequence[str] = VECTOR_DIMS) -> str:
    """The box around the wrong elements, whose shape often points at the tile or the warp at fault."""
    spans = []
    for dim, name in enumerate(("head",) if wrong.dim() == 1 else names[: wrong.dim()]):
        hits = wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1).nonzero()
        spans.append(f"{name} {int(hits[0])}..{int(hits[-1])}")
    return f"at {int(wrong.sum())} of {wrong.numel()} places ({', '.join(spans)})"
