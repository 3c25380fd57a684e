"""A row's tensors, which are the same each time, and our call on them."""

import math
import random
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor

import fmhagen
from benchmarks.masks.rows import CONDITIONS, IMAGE, Row
from fmhagen.runtime.interface import Argument, Interface, Mask
from fmhagen.verify.inputs import Inputs


@dataclass(frozen=True)
class Problem:
    row: Row
    leaves: dict[str, Tensor]  # q, k, and v unless it is K. They require grad where the row has a backward
    options: dict[str, Any]  # the keywords of `attention`
    d_out: Tensor

    @classmethod
    def of(cls, row: Row, device: torch.device) -> Self:
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, device=device)

        batch, seq, heads, queries = row.batch, row.seq, row.heads_q, row.queries or row.seq
        leaves = {"q": normal(batch, queries, heads, row.head_dim)}
        options: dict[str, Any]
        if row.pattern == "chosen":
            leaves["k"] = normal(batch, seq, 1, row.head_dim)
            options = {"indices": uniform(batch, queries, seq).topk(row.chosen).indices.int()}
            options |= {"sinks": 8 * uniform(heads)} if row.head_dim == row.head_dim_v else {}
        else:
            leaves |= {name: normal(batch, seq, heads, row.head_dim) for name in "kv"}
            options = {} if row.tensor else _condition(row, device)
        if row.pattern == "dense bias":
            options["attn_mask"] = normal(1, heads, seq, seq)
        elif row.tensor:
            seen = uniform(batch, 1, seq, seq) < 0.5 if row.pattern == "random" else _structured_mask(row, device)
            bias = torch.zeros_like(seen, dtype=torch.bfloat16).masked_fill_(~seen, -math.inf)
            options["attn_mask"] = seen if row.tensor == "bool" else bias
        if row.page:  # the keys as they were drawn are the pages, which each sequence takes in a shuffled order
            leaves["k"] = leaves["k"].view(-1, row.page, 1, row.head_dim)
            order = torch.randperm(len(leaves["k"]), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
            options["page_table"] = order.view(batch, -1).to(device)
            options["seqlens_k"] = torch.full((batch,), seq, dtype=torch.int32, device=device)
        leaves = {name: leaf.requires_grad_("backward" in row.directions) for name, leaf in leaves.items()}
        return cls(row, leaves, options, normal(batch, queries, heads, row.head_dim_v))

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        q, k, width = self.leaves["q"], self.leaves["k"], self.row.head_dim_v
        return q, k, self.leaves.get("v", k if k.shape[3] == width else k[..., :width])

    def ours(self) -> Tensor:
        return cast(Tensor, fmhagen.attention(*self.operands, **self.options))

    def for_reference(self) -> tuple[Inputs, Interface]:
        """The interface has only what the reference reads."""
        q, k, v = (tensor.detach() for tensor in self.operands)
        if self.row.page:
            k = k[self.options["page_table"].long()].flatten(1, 2)
            v = k[..., : self.row.head_dim_v]
        labels = {f"label_{name}": label for name, label in self.options.get("labels", {}).items()}
        others = labels | {name: self.options[name] for name in self.options.keys() & _DIMS.keys()}
        dims = {name: _DIMS.get(name, ("batch", "seq_k")) for name in others}
        arguments = {
            name: Argument("input", "bf16", ("batch",), "rows", "labels" if name in labels else None)
            for name in ("q", "k", *others)
        }
        interface = Interface(
            arch="sm_90a",
            dtype="bf16",
            head_dim_qk=q.shape[3],
            head_dim_v=v.shape[3],
            tile_q=1,
            tile_kv=1,
            mask=Mask(right=0 if self.options.get("causal") else None),
            where=self.options.get("where"),
            arguments=arguments | {"out": arguments["q"]._replace(role="output")},
        )
        return Inputs(q, k, v, others, dims=dims), interface


_DIMS = {
    "sinks": ("heads_q",),
    "attn_mask": ("batch", "heads_q", "seq_q", "seq_k"),
    "indices": ("batch", "seq_q", "chosen"),
}


def document_lengths(row: Row) -> list[list[int]]:
    """Of each sequence of the batch, which its documents fill."""
    seeded = random.Random(0)
    batch: list[list[int]] = [[] for _ in range(row.batch)]
    for lengths in batch:
        while left := row.seq - sum(lengths):
            lengths.append(min(left, seeded.randint(row.document // 2, row.document * 3 // 2)))
    return batch


def _documents(row: Row) -> Tensor:
    return torch.stack([torch.repeat_interleave(torch.tensor(lengths)) for lengths in document_lengths(row)])


def _condition(row: Row, device: torch.device) -> dict[str, Any]:
    """A prefix is an eighth to a half of its sequence. An image starts each stretch of a document's length."""
    causal, where = CONDITIONS[row.pattern]
    keys, documents = torch.arange(row.seq), _documents(row)
    starts_long_ago = documents == documents.roll(IMAGE, 1).where(keys >= IMAGE, -1)
    labels = {
        "documents": {"doc": documents},
        "prefix": {"prefix": keys < torch.linspace(0.125, 0.5, row.batch).unsqueeze(1) * row.seq + 3},
        "images": {"block": documents.masked_fill(starts_long_ago, -1)},
    }.get(row.pattern, {})
    moved = {name: label.int().to(device) for name, label in labels.items()}
    return {"causal": causal, "where": where} | ({"labels": moved} if moved else {})


def _structured_mask(row: Row, device: torch.device) -> Tensor:
    """Padding leaves from all of a sequence's keys to half."""
    keys = torch.arange(row.seq, device=device)
    if row.pattern == "key padding":
        return keys < (torch.linspace(1, 0.5, row.batch) * row.seq - 3).to(device).view(-1, 1, 1, 1)
    documents = _documents(row).to(device)[:, None]
    return (documents.unsqueeze(3) == documents.unsqueeze(2)) & (keys <= keys.unsqueeze(1))
