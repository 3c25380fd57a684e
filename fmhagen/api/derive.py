"""From the arguments of a call to the spec of the kernel that serves it."""

import contextlib
import hashlib
import math
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
import yaml
from pydantic import ValidationError
from torch import Tensor

from fmhagen.api.choice import Choice, Schedules, schedules_for
from fmhagen.api.fp8 import check_fp8, output_dtype
from fmhagen.codegen.check import plan_document, try_plan
from fmhagen.codegen.families.hopper.rules import TEAM_ROWS
from fmhagen.codegen.families.sm100.shapes import HALF_ROWS
from fmhagen.codegen.model.arguments import forward_arguments
from fmhagen.codegen.model.attention import THIN_ROWS, read_attention
from fmhagen.codegen.model.hardware import ARCHITECTURES, ELEMENTS
from fmhagen.codegen.spec.document import Document, parse_document
from fmhagen.codegen.spec.errors import Refusal, SpecError
from fmhagen.codegen.spec.schema import FARTHEST, Spec, word_of
from fmhagen.runtime.call import fp8
from fmhagen.runtime.call.checks import check_dense, check_group, is_whole, not_deterministic
from fmhagen.runtime.call.tensors import DTYPES, Tensors
from fmhagen.runtime.interface import Argument, members_of

Window = int | Sequence[int | None] | None

_PAGE_ROWS = (16, 64)  # the fewest and the most that TMA takes from a page. Other pages are read row by row
_Q_POS = re.compile(r"\bq_pos\b")
_DTYPE_NAMES = {DTYPES[name]: name for name in ELEMENTS}


class Options(NamedTuple):
    """All of a call but its tensors and its scale."""

    left: int | None = None
    right: int | None = None
    align: str = "bottom_right"
    softcap: float | None = None
    score: str | None = None
    decode: bool | None = None
    num_splits: int | None = None
    return_lse: bool = False
    deterministic: bool | None = None
    where: str | None = None
    backward: bool = False  # whether a gradient can be asked for
    bias: bool = False  # whether attn_mask's can
    rotary: str | None = None  # of a call that appends keys
    fp16: bool = False  # whether an FP8 q has an `out` of that type, which an op does not see

    def keywords(self) -> dict[str, Any]:
        """Those of the op that any call has."""
        return dict(zip(self._fields[:-2], self, strict=False))


class Traits(NamedTuple):
    """All of a call that its spec depends on. It holds the arguments as they came."""

    device: torch.device
    dtype: torch.dtype  # of the output
    kv_dtype: str | None
    q_dtype: str | None
    head_dim_qk: int
    head_dim_v: int
    v_is_k: bool
    band: tuple[int | None, int | None]
    align: str
    where: str | None
    labels: tuple[str, ...]
    mask_dtype: torch.dtype | None
    indices: bool
    softcap: float | None
    sink: bool
    score: str | None
    parameters: tuple[str, ...]
    constants: tuple[str, ...]
    dropout: bool
    varlen: bool
    padded: bool
    pooled: bool
    append: bool | str  # the rotary embedding's style, if there is one
    page_size: int | None
    schedules: Schedules
    lse: bool
    backward: bool
    bias: bool


def choice_of(given: Tensors, options: Options) -> Choice:
    adjusts_scores = bool(options.softcap or options.score or options.where) or "attn_mask" in given
    adjusts_scores |= "dropout" in given
    return Choice(options[:2], options.decode, options.num_splits is not None, adjusts_scores)


def traits_of(given: Tensors, options: Options, by_address: bool = True) -> Traits:
    """Without `by_address`, for tensors that have none, V is taken to be apart from K."""
    for name, kind in (("softcap", numbers.Real), ("score", str), ("where", str)):
        if (value := getattr(options, name)) is not None and (isinstance(value, bool) or not isinstance(value, kind)):
            raise TypeError(f"{name} must be a {'string' if kind is str else 'number'}, not {type(value).__name__}")
    if options.deterministic is not None and not isinstance(options.deterministic, bool):
        raise TypeError(f"deterministic must be None, True or False, not {type(options.deterministic).__name__}")
    for group in ("parameters", "labels"):
        if group in given:
            check_group(group, given[group])
    if "attn_mask" in given:
        check_dense("attn_mask", given["attn_mask"])
    _check_together(given, options)
    try:
        q, k, v = given["q"], given["k"], given["v"]
        check_fp8(given)
        return Traits(
            device=q.device,
            dtype=output_dtype(given, options.fp16),
            kv_dtype=fp8.NAMES.get(k.dtype),
            q_dtype=fp8.NAMES.get(q.dtype),
            head_dim_qk=int(q.shape[-1]),
            head_dim_v=int(v.shape[-1]),
            v_is_k=by_address and is_front_of(v, k),
            band=(options.left, options.right),
            align=options.align,
            where=options.where,
            labels=members_of("labels", given),
            mask_dtype=given["attn_mask"].dtype if "attn_mask" in given else None,
            indices="indices" in given,
            softcap=options.softcap or None,
            sink="sinks" in given,
            score=options.score,
            parameters=members_of("parameters", given),
            constants=members_of("constants", given),
            dropout="dropout" in given,
            varlen="cu_seqlens_q" in given,
            padded="seqlens_k" in given,
            pooled="cache_slots" in given,
            append="k_new" in given and (options.rotary or True),
            page_size=int(k.shape[1]) if "page_table" in given else None,
            schedules=schedules_for(given, q.shape, k.shape, choice_of(given, options)),
            lse=options.return_lse or options.backward,
            backward=options.backward,
            bias=options.bias,
        )
    except (AttributeError, IndexError, KeyError, RuntimeError):
        _name_the_fault(given)
        raise


def _check_together(given: Tensors, options: Options) -> None:
    """In the words of a call, where a spec's refusal would speak of its keys."""
    if "attn_mask" in given and "cu_seqlens_q" in given:
        raise ValueError("attn_mask needs a dense batch: with cu_seqlens_q, use `where`")
    if options.where is None and members_of("labels", given):
        raise ValueError("labels need a `where` that reads them")
    if "indices" not in given:
        return
    if options.where is not None or "attn_mask" in given:
        raise ValueError("indices cannot be used with `where` or attn_mask: write -1 for a key that is not seen")
    if "dropout" in given:
        raise ValueError("dropout_p cannot be used with indices")
    if options.deterministic and options.backward:
        raise not_deterministic()


def band_of(causal: bool, window: Window) -> tuple[int | None, int | None]:
    """How far a query sees to the left and to the right of its diagonal."""
    if window is None:
        return (None, 0) if causal else (None, None)
    if isinstance(window, tuple | list) and len(window) == 2:
        left, right = window
        if _is_distance(left) and _is_distance(right):
            return _limit(left), 0 if causal else _limit(right)
    elif is_whole(window) and (size := int(cast(int, window))) > 0:
        return _limit(size - 1), 0 if causal else _limit(size - 1)
    raise ValueError(
        f"window is {window!r}, and must be a size of 1 or more, "
        "or (left, right) where each is 0 or more, or None for no limit"
    )


def document_of(traits: Traits, arch: str) -> Document:
    """The spec, named for what it does and for a hash of its text."""
    values = _values(traits, arch)
    text = yaml.safe_dump(values, sort_keys=False, width=math.inf)
    left, right = traits.band
    features = {
        f"{'q' if traits.q_dtype else ''}kv_{traits.kv_dtype}": traits.kv_dtype,
        "causal": (left, right) == (None, 0),
        "window": left is not None or bool(right),
        "where": traits.where is not None,
        "masked": traits.mask_dtype is not None,
        "chosen": traits.indices,
        "dropout": traits.dropout,
        "varlen": traits.varlen,
        "paged": traits.page_size is not None,
        "append": traits.append,
        "decode": "decode" in values,
        "short": "q" in values.get("tiler", ()),
        "planned": values.get("schedule") == {"order": "planned"},
    }
    words = [f"hd{traits.head_dim_qk}", values["dtype"], *(word for word, used in features.items() if used)]
    return parse_document(text, f"{'_'.join(words)}_{hashlib.sha256(text.encode()).hexdigest()[:8]}.yaml")


def arguments_of(given: Tensors, options: Options) -> dict[str, Argument]:
    """The declarations of a call's tensors, which are the same for any mask, architecture and kernel."""
    traits = traits_of(given, options._replace(left=None, right=None, decode=False), by_address=False)
    document = document_of(traits._replace(backward=False), next(iter(ARCHITECTURES)))
    try:
        attention = read_attention(Spec.model_validate(document.values))
    except (Refusal, ValidationError):
        plan_document(document)  # to word it
        raise
    return {
        each.name: Argument(each.role, each.dtype, each.dims, each.access, each.group)
        for each in forward_arguments(attention)
    }


@contextlib.contextmanager
def explained(traits: Traits, arch: str) -> Iterator[None]:
    """Adds the cause to the refusal of a spec that needs only to do without its backward, or to have V be K."""
    try:
        yield
    except SpecError as error:
        if traits.backward and try_plan(_values(traits._replace(backward=False), arch)):
            raise SpecError(
                f"an input requires grad, and this call has no backward: call it under torch.no_grad()\n{error}"
            ) from None
        if traits.v_is_k or not try_plan(_values(traits._replace(v_is_k=True), arch)):
            raise
        raise SpecError(
            f"{error}\nAt these head dims v must be the view k[..., :{traits.head_dim_v}]. A compiled function may "
            "copy its arguments apart, so pass it k alone, and slice v inside it."
        ) from None


def _values(traits: Traits, arch: str) -> dict[str, Any]:
    if traits.dtype not in _DTYPE_NAMES:
        raise ValueError(f"q is {traits.dtype}, and must be {' or '.join(map(str, _DTYPE_NAMES))}")
    qk, v, paged = traits.head_dim_qk, traits.head_dim_v, traits.page_size is not None
    decode, order, *_ = traits.schedules[0]
    page = None if traits.page_size is None or traits.indices else _page_rows(traits.page_size)
    values = {
        "arch": arch,
        "dtype": _DTYPE_NAMES[traits.dtype],
        "kv_dtype": traits.kv_dtype,
        "q_dtype": traits.q_dtype,
        "head_dim": qk if qk == v else {"qk": qk, "v": v},
        "mask": _mask(traits),
        "batch": "varlen" if traits.varlen else None,
        "cache": "paged" if paged else "pooled" if traits.pooled else "padded" if traits.padded else None,
        "append": {"rotary": traits.append} if isinstance(traits.append, str) else traits.append or None,
        "decode": decode or None,
        "tiler": _without_none({"q": _tile_rows(traits, arch), "page": page}) or None,
        "operands": {"v": "k"} if traits.v_is_k else None,
        "softmax": _softmax(traits) or None,
        "schedule": None if order == "static" else {"order": order},
        "backward": ({"bias": True} if traits.bias else True) if traits.backward else None,
    }
    return _without_none(values)


def _tile_rows(traits: Traits, arch: str) -> int | None:
    schedule = traits.schedules[0]
    if word_of(arch) != "sm_90a":
        return HALF_ROWS if schedule.is_low else schedule.rows
    if schedule.is_thin and traits.where is None and not (traits.mask_dtype or traits.dropout):
        return THIN_ROWS
    return TEAM_ROWS if schedule.decode and traits.kv_dtype else schedule.rows


def _mask(traits: Traits) -> object:
    if traits.align not in ("bottom_right", "top_left"):
        raise ValueError(f"align is {traits.align!r}, and must be 'bottom_right' or 'top_left'")
    left, right = traits.band
    has_diagonal = traits.band != (None, None) or "q_pos" in str(traits.score) or _Q_POS.search(traits.where or "")
    align = "top_left" if traits.align == "top_left" and has_diagonal else None
    pattern = {
        "where": traits.where,
        "labels": sorted(traits.labels) or None,
        "tensor": _mask_tensor(traits),
        "indices": traits.indices or None,
    }
    mask = _without_none({"left": left, "right": right, "align": align, **pattern})
    return "causal" if mask == {"right": 0} else mask or None


def _mask_tensor(traits: Traits) -> str | None:
    names = {torch.bool: "bool", traits.dtype: _DTYPE_NAMES[traits.dtype], torch.float32: "fp32"}
    if traits.mask_dtype is None:
        return None
    if traits.mask_dtype not in names:
        raise ValueError(f"attn_mask is {traits.mask_dtype}, and must be {' or '.join(map(str, names))}")
    return names[traits.mask_dtype]


def _softmax(traits: Traits) -> dict[str, Any]:
    softmax = {
        "lse": None if traits.lse else False,
        "sink": traits.sink or None,
        "softcap": None if traits.softcap is None else float(traits.softcap),
        "score": traits.score,
        "parameters": sorted(traits.parameters) or None,
        "constants": sorted(traits.constants) or None,
        "dropout": traits.dropout or None,
    }
    return _without_none(softmax)


def _page_rows(page_size: int) -> int:
    fewest, most = _PAGE_ROWS
    return 1 if page_size % fewest else math.gcd(page_size, most)


def is_front_of(v: Tensor, k: Tensor) -> bool:
    if v.data_ptr() != k.data_ptr():
        return False
    # Empty and meta tensors have no address to go by.
    same_start = v.untyped_storage() is k.untyped_storage() and v.storage_offset() == k.storage_offset()
    return same_start and v.stride() == k.stride() and v.shape[-1] <= k.shape[-1]


def _is_distance(value: object) -> bool:
    return value is None or (is_whole(value) and cast(int, value) >= 0)


def _limit(distance: int | None) -> int | None:
    """Callers write a huge number for no limit."""
    return None if distance is None or distance > FARTHEST else int(distance)


def _name_the_fault(given: Tensors) -> None:
    for name in ("q", "k", "v", *given):
        check_dense(name, given.get(name))
        if name in ("q", "k", "v") and given[name].dim() < 3:
            shape = tuple(given[name].shape)
            raise ValueError(f"{name} has shape {shape}, and must be (batch, seq, heads, dim)") from None


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
