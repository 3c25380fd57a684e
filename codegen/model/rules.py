"""Rules that hold on both architectures."""

import keyword
from collections.abc import Sequence
from typing import TypeVar

from ..spec import expressions
from ..spec.errors import Fix, Key, Refusal
from ..spec.schema import Spec
from .plan import Attention

T = TypeVar("T")

PAGE_ROWS = (16, 32, 64)
DEFAULT_RESCALE_THRESHOLD = 8.0  # P stays under 2^8, far from fp16's limit


def read_attention(spec: Spec) -> Attention:
    dims, mask, softmax = spec.head_dim, spec.mask, spec.softmax
    if spec.operands.v == "k" and dims.v > dims.qk:
        raise Refusal(("operands", "v"), f"V cannot be K: it has {dims.v} columns and K has {dims.qk}")
    score = _read_score(spec)
    has_diagonal = (mask.left, mask.right) != (None, None) or (
        score is not None and "q_pos" in expressions.names(score)
    )
    if "align" in mask.model_fields_set and not has_diagonal:
        raise Refusal(("mask", "align"), "`mask.align` has no effect without `left`, `right` or a score with q_pos")
    if spec.cache != "paged":
        refuse_if_set(("tiler", "page"), spec.tiler.page, "the cache is not paged")
    if not softmax.normalize and softmax.lse is not None:
        raise Refusal(
            ("softmax", "lse"),
            "`softmax.lse` has no effect with `normalize: false`, which returns row_max and row_sum",
            fixes=[Fix(("softmax",), {"lse": None})],
        )
    return Attention(
        arch=spec.arch,
        dtype=spec.dtype,
        head_dim_qk=dims.qk,
        head_dim_v=dims.v,
        mask=mask,
        v_is_k=spec.operands.v == "k",
        normalize=softmax.normalize,
        lse=softmax.normalize and softmax.lse is not False,
        sink=softmax.sink,
        softcap=softmax.softcap,
        score=score,
        parameters=softmax.parameters,
        varlen=spec.batch == "varlen",
        cache=spec.cache,
        page=choose(("tiler", "page"), spec.tiler.page, PAGE_ROWS, "rows")[0] if spec.cache == "paged" else None,
        decode=spec.decode,
    )


def _read_score(spec: Spec) -> expressions.Expression | None:
    text, parameters = spec.softmax.score, spec.softmax.parameters
    for index, name in enumerate(parameters):
        if name in (*expressions.VARIABLES, *expressions.FUNCTIONS, *parameters[:index]) or keyword.iskeyword(name):
            raise Refusal(("softmax", "parameters", str(index)), f"the name `{name}` is taken", offset=0)
    try:
        score = None if text is None else expressions.parse(text, parameters)
    except expressions.ScoreError as error:
        raise Refusal(("softmax", "score"), error.message, label=error.label, offset=error.offset) from None
    used = set(() if score is None else expressions.names(score))
    for index, name in enumerate(parameters):
        if name not in used:
            raise Refusal(("softmax", "parameters", str(index)), f"`softmax.score` does not use `{name}`", offset=0)
    if score is not None and "score" not in used:
        raise Refusal(("softmax", "score"), "`softmax.score` must use `score`, the scaled product of query and key")
    if score == "score":
        refuse_if_set(("softmax", "score"), text, "it leaves the score as it is")
    return score


def rescale_threshold(spec: Spec) -> float:
    """With a threshold, the row maximum may lag. A kernel that returns it therefore keeps it exact unless asked."""
    if spec.softmax.rescale_threshold is not None:
        return spec.softmax.rescale_threshold
    return DEFAULT_RESCALE_THRESHOLD if spec.softmax.normalize else 0.0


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


def refuse_if_set(key: Key, given: object, reason: str) -> None:
    """A key that would not change the kernel is an error, not something to ignore."""
    if given is not None:
        raise Refusal(key, f"`{'.'.join(key)}` has no effect: {reason}", fixes=[Fix(key[:-1], {key[-1]: None})])
