"""Attention over the cache of continuous batching, read in place.

Transformers lists every cached token on the host in each step, and then copies them all out in each layer. We list only
the pages. A sliding layer keeps a ring of `window` slots, with position p in slot p % window.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmhagen.api.functional import attention

_FIRST_CAPACITY = 1 << 17  # tokens of one request. A table that grows has its CUDA graphs captured again


class Request(NamedTuple):
    name: str
    past: int
    queries: int


class _Group(NamedTuple):
    """Layers that share a page table."""

    allocator: Any
    pages_a_block: int
    window: int | None


class _Layer(NamedTuple):
    group: int
    k: Tensor  # (pages, page_size, heads, dim)
    v: Tensor


def _layout(cache: Any) -> tuple[list[_Group], dict[int, _Layer]]:
    if hasattr(cache, "group_cache_managers"):  # Transformers 5.17
        groups = [_Group(each, 1, getattr(each, "sliding_window", None)) for each in cache.group_cache_managers]
        k, v = (
            [each.unflatten(0, (-1, cache.block_size)) for each in kv] for kv in (cache.key_cache, cache.value_cache)
        )
        places = cache.layer_index_to_group_indices.items()
        return groups, {layer: _Layer(group, k[index], v[index]) for layer, (group, index) in places}
    groups = [
        _Group(each, each.block_physical_stride // each.tokens_per_page, getattr(each, "sliding_window", None))
        for each in cache.cache_allocators.values()
    ]
    owners = cache.layer_to_allocator.items()
    return groups, {layer: _Layer(each.index, *each._kv_page_views[layer]) for layer, each in owners}


class Pages:
    """The current step's tables, at addresses that CUDA graphs can keep."""

    def __init__(self, cache: Any, most_requests: int, stream: torch.cuda.Stream | None) -> None:
        self.groups, self.layers = _layout(cache)
        self.stream, self.most_requests = stream, most_requests
        pages = next(iter(self.layers.values())).k
        self.device, page_size = pages.device, pages.shape[1]
        self.window = max(group.window or 0 for group in self.groups)
        self.overwrites = False  # whether the step's new keys take slots that some of its queries still see
        with torch.cuda.stream(stream):
            self.lengths = self._zeros(4, most_requests)  # after the step and before it, then the same within a ring
            widths = (-(-(group.window or _FIRST_CAPACITY) // page_size) for group in self.groups)
            self.tables = [self._zeros(most_requests, width) for width in widths]
            # For each slot of a ring, how many of the step's queries see what it held before the step.
            self.viewers = self._zeros(most_requests, -(-self.window // page_size) * page_size)

    @property
    def graph_key(self) -> tuple[int, ...]:
        return (self.overwrites, *(table.shape[1] for table in self.tables))

    def prepare(self, requests: Sequence[Request]) -> None:
        """The stream runs this after the previous step, which may still be reading the tables."""
        lengths = np.zeros(self.lengths.shape, np.int32)
        lengths[:2, : len(requests)] = np.array([(each.past + each.queries, each.past) for each in requests]).T
        lengths[2:] = lengths[:2].clip(max=self.window)
        self.overwrites = any(each.queries > 1 and each.past + each.queries > self.window > 0 for each in requests)
        with torch.cuda.stream(self.stream):
            self._upload(self.lengths, lengths)
            for index in range(len(self.groups)):
                self._list_pages(index, requests)
            if self.overwrites:
                slots = torch.arange(self.viewers.shape[1], dtype=torch.int32, device=self.device)
                self.viewers[: len(requests)] = (slots - self.lengths[1, : len(requests), None]) % self.window

    def _list_pages(self, index: int, requests: Sequence[Request]) -> None:
        group = self.groups[index]
        blocks = [group.allocator.block_table[each.name] for each in requests]
        rows = np.zeros((len(requests), width := max(map(len, blocks))), np.int32)
        for row, each in zip(rows, blocks, strict=True):
            row[: len(each)] = each
        if self.tables[index].shape[1] < width:
            self.tables[index] = self._zeros(self.most_requests, 2 * width)
        self._upload(self.tables[index][: len(requests), :width], rows * group.pages_a_block)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.device)

    def _upload(self, target: Tensor, values: np.ndarray) -> None:
        source = torch.from_numpy(values)
        target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)

    def layer_for(self, index: int, k: Tensor, v: Tensor, window: int | None) -> _Layer:
        """Transformers lays the cache out from the model's config, which a layer may not follow."""
        layer = self.layers[index]
        if not k.shape[1:] == v.shape[1:] == layer.k.shape[2:]:
            shapes = (tuple(each.shape[-2:]) for each in (k, v, layer.k))
            raise ValueError("its keys and values have the heads and dims {} and {}, and the cache {}".format(*shapes))
        if window is not None and window != (kept := self.groups[layer.group].window):
            raise ValueError(f"its sliding_window is {window}, and the cache's is {kept}")
        return layer

    def attend(
        self, layer: _Layer, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, slots: list[Tensor], **options: Any
    ) -> Tensor:
        """Stores the step's `k` and `v`, which like `q` are (tokens, heads, dim), at the group's `slots`."""
        batch = len(starts) - 1
        window = self.groups[layer.group].window
        step = {"cu_seqlens_q": starts, "page_table": self.tables[layer.group][:batch], **options}
        if window is None or not self.overwrites:
            _store(layer, slots[layer.group], k, v)
            # A ring is out of order only where there is one query, which sees all of it.
            lengths = self.lengths[0 if window is None else 2, :batch]
            out: Tensor = attention(q, layer.k, layer.v, causal=True, seqlens_k=lengths, **step)
            return out
        step |= {"where": "q_pos < viewers[k_pos]", "labels": {"viewers": self.viewers[:batch]}, "align": "top_left"}
        step |= {"seqlens_k": self.lengths[3, :batch], "sinks": None}
        old = attention(q, layer.k, layer.v, **step, return_lse=True)
        _store(layer, slots[layer.group], k, v)
        options |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "causal": True, "window": window}
        return _merged(*old, *attention(q, k, v, **options, return_lse=True))


def _store(layer: _Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
    layer.k.flatten(0, 1).index_copy_(0, slots, k)
    layer.v.flatten(0, 1).index_copy_(0, slots, v)


def _merged(old: Tensor, old_lse: Tensor, new: Tensor, new_lse: Tensor) -> Tensor:
    """Every query sees its own key, so `new_lse` is finite. The sum is in fp32."""
    share = (old_lse - new_lse).sigmoid().T[..., None]
    return torch.addcmul(old * share, new, 1 - share, out=new)
