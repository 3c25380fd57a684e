"""Says what pydantic found wrong with a spec in the spec's own terms, and guesses what was meant."""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from pydantic_core import ErrorDetails

from .document import Document
from .errors import Key, Position, Problem, clipped
from .schema import FP8, Section, Spec, word_of

# By pydantic's type of error.
_WANTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "float_parsing": "a number",
    "float_type": "a number",
    "greater_than_equal": "at least {ge}",
    "int_from_float": "a whole number",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "less_than_equal": "at most {le}",
    "literal_error": "{expected}",
    "model_type": "a mapping of keys to values",
    "multiple_of": "a multiple of {multiple_of}",
    "string_pattern_mismatch": "a lower-case name of 24 characters at most",
    "string_type": "text",
    "too_long": "a list of {max_length} at most",
    "tuple_type": "a list in square brackets",
}

# Other libraries' words for our keys.
_FOREIGN = {
    "causal": "mask: causal",
    "is_causal": "mask: causal",
    "window": "mask: {left: N, right: 0}",
    "window_size": "mask: {left: N, right: 0}",
    "sliding_window": "mask: {left: N, right: 0}",
    "attn_mask": "mask: {tensor: bool}",
    "mask_mod": "mask: {where: CONDITION}",
    "topk": "mask: {indices: true}",
    "varlen": "batch: varlen",
    "paged": "cache: paged",
    "kv_cache_dtype": "kv_dtype: e4m3",
    "page_size": "tiler: {page: N}",
    "block_m": "tiler: {q: N}",
    "block_n": "tiler: {kv: N}",
    "num_stages": "smem: {kv: {stages: N}}",
}
_AT_RUN_TIME = (
    *("batch_size", "heads", "num_heads", "seq_len", "seqlen"),
    *("scale", "softmax_scale", "q_scale", "k_scale", "v_scale"),
)


def problems_of(document: Document, errors: Sequence[ErrorDetails]) -> Iterator[Problem]:
    """One problem for each mistake: a misspelt key is not also missing, and a malformed number not also no number."""
    keys = [tuple(map(str, details["loc"])) for details in errors]
    misspelt = {(*key[:-1], close_key(key)) for key in keys[:100] if key and key not in _keys()}
    told = {problem.at for problem in document.problems}
    for key, details in zip(keys, errors, strict=True):
        if details["type"] == "extra_forbidden":
            yield Problem(document.position(key), f"unknown key `{_dotted(key)}`", _hint(key))
        elif details["type"] == "missing":
            if key not in misspelt:
                yield Problem(document.position(key), f"`{_dotted(key)}` is required")
        else:
            key = key if key in document.positions else key[:-1]  # a shorthand, such as one head_dim for both
            mark = node.start_mark if (node := document.scalars.get(key)) else None
            if not mark or Position(mark.line + 1, mark.column + 1, mark.name) not in told:
                yield _wrong_value(document, key, details)


def is_known(key: Key) -> bool:
    return key in _keys()


def close_key(key: Key) -> str | None:
    """The key of the same section that `key` may be a misspelling of."""
    return _closest(key[-1], _names_in(key[:-1]))


def _wrong_value(document: Document, key: Key, details: ErrorDetails) -> Problem:
    context = {name: f"{v:g}" if isinstance(v, float) else v for name, v in details.get("ctx", {}).items()}
    wanted = _WANTED.get(details["type"], "of another kind").format(**context)
    node = document.scalars.get(key)
    found = f", not {clipped(node.value) or 'empty'}" if node else ""
    close = _closest(node.value, re.findall(r"'(\w+)'", wanted)) if node else None
    label = f"did you mean `{close}`?" if close else ""
    if key == ("dtype",) and node and (fp8 := word_of(node.value)) in get_args(FP8):
        label = f"this is the output's type: for FP8 inputs add `kv_dtype: {fp8}`, and see `q_dtype`"
    if details["type"] == "model_type" and key:
        label = f"such as {{{_names_in(key)[0]}: ...}}"
    subject = f"`{_dotted(key)}`" if key else "a spec"
    at = document.position(key, 0 if node and node.value else None)
    return Problem(at, f"{subject} must be {wanted.replace(chr(39), '')}{found}", label)


def _hint(key: Key) -> str:
    name = _plain(key[-1])
    if ":" in name:
        return "a colon needs a space after it"
    if ")" in name:
        return "inside braces, a formula that has a comma needs quotes"
    if name in _AT_RUN_TIME:
        return "that is an argument of the call, not of the spec"
    if name in _FOREIGN:
        return f"did you mean `{_FOREIGN[name]}`?"
    parts = tuple(name.split("."))
    elsewhere = [known for known in _keys() if known[-len(parts) :] == parts and known[:-1] != key[:-1]]
    elsewhere = [known for known in elsewhere if (known[0] == "backward") == (key[0] == "backward")] or elsewhere
    if len(elsewhere) == 1:
        *sections, last = elsewhere[0]
        nested = "".join(f"{section}: {{" for section in sections) + f"{last}: ..." + "}" * len(sections)
        return f"did you mean `{nested}`{'' if sections else ', not indented'}?"
    close = close_key(key)
    return f"did you mean `{close}`?" if close else f"the keys here are {', '.join(_names_in(key[:-1]))}"


def _closest(typed: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(_plain(typed), names, n=1, cutoff=0.65)), None)


def _plain(typed: str) -> str:
    return re.sub(r"[- ]", "_", clipped(typed).lower())


def _dotted(key: Key) -> str:
    return ".".join(map(clipped, key))


def _names_in(section: Key) -> list[str]:
    return [key[-1] for key in _keys() if key[:-1] == section]


@functools.cache
def _keys(section: type[Section] = Spec) -> tuple[Key, ...]:
    """Every documented key under `section`."""
    keys: list[Key] = []
    for name, field in section.model_fields.items():
        keys += [(name,)] if field.description else []
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and Section in kind.__mro__:
                keys += [(name, *key) for key in _keys(kind)]
    return tuple(keys)
