"""The ops that the first release put into graphs. Exported programs name them, so their schemas must never change.

Each decomposes into the op that has taken its place.
"""

from typing import Any

import torch
from torch import Tensor

from fmhagen.runtime.call import ops
from fmhagen.runtime.call.tensors import Tensors, gather
from fmhagen.runtime.call.traceable import loaded

_OPTIONAL = ("sinks", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "page_table")
_TAIL = ", ".join(f"Tensor? {name}=None" for name in _OPTIONAL)
_LIBRARY = torch.library.Library("fmhagen", "FRAGMENT")


def _given(q: Tensor, k: Tensor, v: Tensor | None, parameters: list[Tensor], names: str, *optional: Any) -> Tensors:
    by_name = dict(zip(names.split(","), parameters, strict=True)) if names else None
    return gather(q=q, k=k, v=v, parameters=by_name, **dict(zip(_OPTIONAL, optional, strict=False)))


def _attention(*arguments: Any, **options: Any) -> list[Tensor]:
    results = ops.call_op(torch.ops.fmhagen.attend, _given(*arguments), **options)
    return list(results[: 1 + options.get("return_lse", False)])


def _kernel(*arguments: Any, **options: Any) -> list[Tensor]:
    key, settings = arguments[5], {"scale": None, "return_lse": False, "num_splits": None} | options
    count = 1 + bool(settings["return_lse"]) if loaded(key).interface.normalized else 3
    results = ops.call_op(torch.ops.fmhagen.launch, _given(*arguments[:5], *arguments[6:]), key=key, **settings)
    return list(results[:count])


_LIBRARY.define(
    f"attention(Tensor q, Tensor k, Tensor v, Tensor[] parameters, str parameter_names, {_TAIL}, *, "
    'SymInt? left=None, SymInt? right=None, str align="bottom_right", float? scale=None, float? softcap=None, '
    "str? score=None, bool? decode=None, SymInt? num_splits=None, bool return_lse=False) -> Tensor[]"
)
_LIBRARY.define(
    f"kernel(Tensor q, Tensor k, Tensor? v, Tensor[] parameters, str parameter_names, str key, {_TAIL}, *, "
    "float? scale=None, SymInt? num_splits=None, bool return_lse=False) -> Tensor[]"
)
_LIBRARY.impl("attention", _attention, "CompositeImplicitAutograd")
_LIBRARY.impl("kernel", _kernel, "CompositeImplicitAutograd")
