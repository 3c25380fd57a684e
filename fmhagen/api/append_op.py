"""The custom op of a call that appends keys. Unlike `attend`, it tells torch that it writes the cache."""

from typing import Any

import torch
from torch import Tensor

from fmhagen.api.attend_op import fake_results, options_from
from fmhagen.api.derive import Options
from fmhagen.api.kernels import CALLS, prepare
from fmhagen.runtime.call import ops
from fmhagen.runtime.call.checks import check_dense
from fmhagen.runtime.call.declared import by_key, joined, keywords
from fmhagen.runtime.call.tensors import Tensors

_OPTIONS = ("left", "right", "softcap", "score", "num_splits", "return_lse", "rotary")


def call(given: Tensors, options: Options, scale: float | None) -> tuple[Tensor, Tensor]:
    for key, tensor in given.items():
        check_dense(key, tensor)
    others = {key: tensor for key, tensor in given.items() if key not in ("q", "k", "v")}
    named = keywords({name: getattr(options, name) for name in _OPTIONS})
    results: tuple[Tensor, Tensor] = torch.ops.fmhagen.append_and_attend(
        given["q"], given["k"], given["v"], list(others.values()), joined(others), scale=scale, **named
    )
    return results


@torch.library.custom_op("fmhagen::append_and_attend", mutates_args=("k", "v"))
def _append_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    keys: str,
    *,
    scale: float | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    score: str | None,
    num_splits: int | None,
    return_lse: bool,
    rotary: str | None,
) -> tuple[Tensor, Tensor]:
    given = {"q": q, "k": k, "v": v, **by_key(tensors, keys)}
    options = options_from(
        dict(zip(_OPTIONS, (left, right, softcap, score, num_splits, return_lse, rotary), strict=True))
    )
    results: tuple[Tensor, Tensor] = ops.padded(CALLS.recall(prepare, given, options)(given, scale), 2)
    return results


@_append_and_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], keys: str, **options: Any) -> Any:
    return fake_results({"q": q, "k": k, "v": v, **by_key(tensors, keys)}, options)
