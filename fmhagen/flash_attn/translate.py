"""From flash_attn's conventions to those of `attention`, and back for its errors."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fmhagen.api.choice import Band
from fmhagen.api.derive import band_of
from fmhagen.api.fp8 import check_columns
from fmhagen.runtime.call.checks import check_dense
from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.interface import member_key

ALIBI = "score - slope * abs(q_pos - k_pos)"
SLOPES = member_key("constants", "slope")
NO_WINDOW = (-1, -1)
HEAD_MULTIPLE = 8

_OPERANDS = ("q", "k", "v", "k_new", "v_new")


def band_from(causal: bool, window_size: Sequence[int]) -> Band:
    if type(window_size) is tuple and window_size == NO_WINDOW:
        return (None, 0) if causal else (None, None)
    try:
        left, right = (operator.index(side) for side in window_size)
    except (TypeError, ValueError):
        raise ValueError(f"window_size is {window_size!r}, and must be two whole numbers, -1 for no limit") from None
    return band_of(causal, (None if left < 0 else left, None if right < 0 else right))


def cap_from(softcap: float) -> float | None:
    return softcap if softcap > 0 else None


def slopes_from(alibi_slopes: Tensor, given: Tensors) -> Tensor:
    """For each sequence and head. As in flash_attn, they get no gradient."""
    check_dense("alibi_slopes", alibi_slopes)
    batch = given["cu_seqlens_q"].shape[0] - 1 if "cu_seqlens_q" in given else given["q"].shape[0]
    shape = (batch, given["q"].shape[-2])
    if alibi_slopes.dtype != torch.float32 or alibi_slopes.shape not in (shape, shape[1:]):
        found = f"{alibi_slopes.dtype} of shape {tuple(alibi_slopes.shape)}"
        raise ValueError(f"alibi_slopes is {found}, and must be torch.float32 of shape {shape[1:]} or {shape}")
    return alibi_slopes.detach().expand(shape)


def odd_head_dim(q: Any) -> int:
    """That of a q that must be padded, or else 0. Whatever is no tensor is left for the checks to refuse."""
    shape = getattr(q, "shape", None)
    return shape[-1] if shape and shape[-1] % HEAD_MULTIPLE else 0


def padded(given: Tensors) -> Tensors:
    """With copies of the operands, whose heads end in columns of zeros."""
    wide, columns = dict(given), given["q"].shape[-1]
    for key in (key for key in _OPERANDS if key in given):
        check_dense(key, given[key])
        check_columns(key, given[key])
        if given[key].shape[-1:] != (columns,):
            raise ValueError(f"{key} has shape {tuple(given[key].shape)}, and must end in {columns}, as q does")
        wide[key] = pad(given[key], (0, -columns % HEAD_MULTIPLE))
    return wide


def reworded(error: Exception, names: Mapping[str, str]) -> Exception:
    """With each tensor under the name that the caller knows it by."""
    names = {SLOPES: "alibi_slopes", "scale": "softmax_scale", "page_table": "block_table", **names}
    known = "|".join(map(re.escape, names))
    error.args = (re.sub(rf"(?<!\w)({known})(?!\w)", lambda found: names[found[0]], str(error)),)
    return error
