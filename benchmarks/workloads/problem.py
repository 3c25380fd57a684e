"""A case's tensors, laid out as a server would hold them, and our call on them."""

import itertools
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor

import fmhagen
from benchmarks.workloads.case import Case
from fmhagen.verify.inputs import Inputs


@dataclass(frozen=True)
class Problem:
    case: Case
    q: Tensor
    k: Tensor
    v: Tensor
    lengths: dict[str, Tensor]  # by the keywords of `attention`

    @classmethod
    def of(cls, case: Case, device: torch.device) -> Self:
        """Normal values, and shuffled pages."""
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)

        queries, keys = case.query_counts, case.key_counts
        q_rows: tuple[int, ...] = (sum(queries),)
        k_rows: tuple[int, ...] = (sum(keys),)
        lengths = {"cu_seqlens_q": _starts(queries)}
        if case.layout == "dense":
            (group,) = case.groups
            q_rows, k_rows, lengths = (group.sequences, group.queries), (group.sequences, group.keys), {}
        elif case.layout == "ragged":
            lengths["cu_seqlens_k"] = _starts(keys)
        else:
            lengths["seqlens_k"] = torch.tensor(keys, dtype=torch.int32)
            lengths["page_table"], pages = _page_table(lengths["seqlens_k"], case)
            k_rows = (pages, case.page)
        q = normal(*q_rows, case.heads[0], case.head_dim).mul_(case.spread)
        k = normal(*k_rows, case.heads[1], case.head_dim)
        v = k[..., : case.v_in_k] if case.v_in_k else normal(*k.shape)
        return cls(case, q, k, v, {name: tensor.to(device) for name, tensor in lengths.items()})

    def ours(self) -> Tensor:
        options: dict[str, Any] = {"softcap": self.case.softcap, "num_splits": self.case.num_splits, **self.lengths}
        return cast(Tensor, fmhagen.attention(self.q, self.k, self.v, causal=self.case.causal, **options))

    def rows_of(self, tensor: Tensor, index: int) -> Tensor:
        """One group's part of the queries or of an output, as (batch, seq, heads, dim)."""
        groups = self.case.groups
        start, (sequences, queries, _) = sum(n * q for n, q, _ in groups[:index]), groups[index]
        return _batch_in(tensor, start, sequences, queries)

    def unpaged(self, index: int, chosen: slice = slice(None)) -> Inputs:
        """The chosen sequences of one group, as a dense batch."""
        before, (sequences, _, keys) = self.case.groups[:index], self.case.groups[index]

        def dense(cache: Tensor) -> Tensor:
            if self.case.layout != "paged":
                return _batch_in(cache, sum(n * k for n, _, k in before), sequences, keys)[chosen]
            table = self.lengths["page_table"].narrow(0, sum(group.sequences for group in before), sequences)
            pages = table[chosen, : -(-keys // self.case.page)]
            return cache[pages.long()].flatten(1, 2)[:, :keys].contiguous()

        return Inputs(self.rows_of(self.q, index)[chosen], dense(self.k), dense(self.v))


def _batch_in(tensor: Tensor, start: int, sequences: int, length: int) -> Tensor:
    """A view of the sequences from a token on, in a dense or a packed tensor."""
    return torch.unflatten(tensor.flatten(0, -3).narrow(0, start, sequences * length), 0, (sequences, length))


def _starts(counts: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def _page_table(keys: Tensor, case: Case) -> tuple[Tensor, int]:
    """And how many pages it names. Entries past a sequence's end are 0."""
    used = torch.arange(0, case.table_keys, case.page) < keys[:, None]
    order = torch.randperm(int(used.sum()), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return torch.zeros(used.shape, dtype=torch.int32).masked_scatter_(used, order), len(order)
