"""Rules that hold in every family."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ..spec.errors import Fix, Key, Refusal
from ..spec.schema import Spec
from .hardware import ELEMENTS

T = TypeVar("T")
R = TypeVar("R")


def computes_in_fp16(spec: Spec, q_in_registers: bool = False) -> bool:
    """Whether a bf16 kernel's 16-bit operands are fp16, to which FP8 widens in a quarter of the work.

    Q must be FP8 too, or where it can be converted. P must need none of bf16's range.
    """
    softmax = spec.softmax
    p_fits = softmax.offset is None and (softmax.rescale_threshold or 0) <= ELEMENTS["fp16"].headroom
    return spec.dtype == "bf16" and p_fits and bool(spec.q_dtype or (spec.kv_dtype and q_in_registers))


def rescale_threshold(spec: Spec, in_fp16: bool = False) -> float:
    """With a threshold, the row maximum may lag. A kernel that returns it therefore keeps it exact unless asked."""
    given, most = spec.softmax.rescale_threshold, ELEMENTS["fp16" if in_fp16 else spec.dtype].headroom
    if given is None:
        has_maximum = spec.softmax.function == "exp" and spec.softmax.offset is None
        return most if spec.softmax.normalize and has_maximum else 0.0
    if given > most:
        raise Refusal(
            ("softmax", "rescale_threshold"),
            f"`softmax.rescale_threshold` must be at most {most:g} in {spec.dtype}, or P could overflow",
            fixes=[Fix(("softmax",), {"rescale_threshold": int(most)})],
        )
    return given


def choose(key: Key, given: T | None, allowed: Sequence[T], where: str) -> Sequence[T]:
    """The values left for `key`: the spec's own, which must be allowed, or all that are, the most wanted first."""
    if given is None:
        return allowed
    if given not in allowed:
        *others, last = map(str, sorted(allowed, key=lambda value: (len(str(value)), str(value))))
        listed = f"{', '.join(others)} or {last}" if others else last
        raise Refusal(
            key,
            f"`{'.'.join(key)}` must be {listed} {where}, not {given}",
            fixes=[Fix(key[:-1], {key[-1]: value}) for value in allowed],
        )
    return [given]


def first_accepted(options: Iterable[T], attempt: Callable[[T], R]) -> R:
    """If every option is refused, the refusal is that of the last."""
    *preferred, last = options
    for option in preferred:
        try:
            return attempt(option)
        except Refusal:
            continue
    return attempt(last)


def refuse_if_set(key: Key, given: object, reason: str) -> None:
    """A key that would not change the kernel is an error, not something to ignore."""
    if given is not None:
        raise Refusal(key, f"`{'.'.join(key)}` has no effect: {reason}", fixes=[Fix(key[:-1], {key[-1]: None})])
