"""The reference in place of the kernel."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fmhagen.api import functional
from fmhagen.api.kernels import forget_kernels
from fmhagen.integrations.transformers import backend
from fmhagen.runtime import loader
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.interface import Interface, Mask
from fmhagen.runtime.store.target import Target
from fmhagen.verify import reference, visibility

_SIZES = dict.fromkeys(("head_dim_qk", "head_dim_v", "tile_q", "tile_kv"), 8)  # the reference reads none of them
_TENSORS = (*"qkv", "sinks", "out")
_PLAIN = Interface.model_validate({"arch": "sm_90a", "dtype": "bf16", "mask": {}, "tensors": _TENSORS} | _SIZES)


@dataclass
class StandIn:
    """Unlike a kernel it takes fp32, in which rounding is far smaller than the effect of any wrong mask."""

    checked: bool = False  # a call first goes through `attention`, as far as the launch
    broken: bool = False  # a query sees the wrong keys
    calls: list[dict[str, Any]] = field(default_factory=list)  # the options of each

    @contextlib.contextmanager
    def installed(self) -> Iterator["StandIn"]:
        with (
            mock.patch.object(backend, "attention", self.attention),
            mock.patch.object(loader, "load_target", _idle_kernel),
            mock.patch.object(loader, "arch_of", lambda device: "sm_90a"),
        ):
            try:
                yield self
            finally:
                forget_kernels()

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        self.calls.append(dict(options))
        if self.checked:
            functional.attention(q, k, v, **options)
        if "cu_seqlens_q" not in options:
            return self._dense(q, k, v, **options)
        spans = [itertools.starmap(slice, itertools.pairwise(options.pop(f"cu_seqlens_{n}").tolist())) for n in "qk"]
        out = q.new_full((*q.shape[:2], v.shape[2]), torch.nan)
        for rows, keys in zip(*spans, strict=True):
            if rows.stop > rows.start:
                out[rows] = self._dense(q[None, rows], k[None, keys], v[None, keys], **options)[0]
        return out

    def _dense(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        window: tuple[int | None, int | None],
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
        return_lse: bool = False,
        seqlens_k: Tensor | None = None,
        **narrowing: Any,
    ) -> Any:
        (batch, seq_q, heads, dim), seq_k = q.shape, k.shape[1]
        if self.broken:
            window, narrowing = _broken(window[0], 0 if narrowing and window[1] is None else window[1]), {}
        rows, keys = torch.full((batch,), seq_q), torch.full((batch,), seq_k) if seqlens_k is None else seqlens_k
        sight = visibility.positions(Mask(left=window[0], right=window[1]), slice(0, seq_q), seq_k, rows, keys)
        sight = _narrowed(sight, keys, torch.arange(heads), **narrowing)
        scores = reference.scores_of(q.float(), k.float(), dim**-0.5 if scale is None else scale)
        logits = reference.logits_of(scores, {}, 0, _PLAIN.model_copy(update={"softcap": softcap}), sight)
        sinks = None if sinks is None else sinks.view(-1, 1, 1)
        out, lse, _ = reference.weighted(logits, v.float(), sinks, sight.listings)
        out = out.to(q.dtype).contiguous()
        return (out, lse.mT) if return_lse else out


def _narrowed(
    sight: visibility.Positions,
    keys: Tensor,
    heads: Tensor,
    where: str | None = None,
    labels: dict[str, Tensor] | None = None,
    attn_mask: Tensor | None = None,
    indices: Tensor | None = None,
) -> visibility.Positions:
    if where is not None:
        arguments = {f"label_{name}": each for name, each in (labels or {}).items()}
        sight = visibility.under_condition(sight, where, arguments, keys, heads)
    if attn_mask is not None:
        sight = visibility.under_mask(sight, attn_mask)
    return sight if indices is None else visibility.under_indices(sight, indices)


def _broken(left: int | None, right: int | None) -> tuple[int | None, int | None]:
    """Full attention becomes causal, and any other sees one more key."""
    return left, 0 if right is None else right + 1


def _idle_kernel(target: Target, bundle: object = None, spec: str = "") -> Kernel:
    return Kernel("idle", target.module.interface, lambda *_: None, {torch.device("cpu"): 132}, emulated=True)
