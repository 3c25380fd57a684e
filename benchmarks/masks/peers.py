"""The other ways to compute a problem. Each gives the output as ours does, for autograd to differentiate."""

import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

import fmhagen
from benchmarks.masks.problem import Problem, document_lengths
from benchmarks.masks.rows import CHUNK, SINK_KEYS, WINDOW
from fmhagen.bench.workload import BACKENDS

Attend = Callable[[], Tensor]


def ragged(problem: Problem) -> Attend:
    """Our own kernel for a ragged batch, with each document as a sequence."""
    lengths = itertools.chain.from_iterable(document_lengths(problem.row))
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(problem.d_out.device)

    def call() -> Tensor:
        q, k, v = (tensor.flatten(0, 1) for tensor in problem.operands)
        out = fmhagen.attention(q, k, v, causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts)
        return cast(Tensor, out).view_as(problem.d_out)

    return call


def sdpa(backend: str, problem: Problem) -> Attend:
    def call() -> Tensor:
        with sdpa_kernel(BACKENDS[backend]):
            q, k, v = (tensor.transpose(1, 2) for tensor in problem.operands)
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, problem.options["attn_mask"])
        return out.transpose(1, 2)

    return call


class Flex:
    """Compiled FlexAttention with its default blocks, for one row. Its first calls compile it, for static shapes."""

    def __init__(self, problem: Problem) -> None:
        import torch._functorch.config
        import torch._inductor.config
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        torch._inductor.config.compile_threads = 1  # the other cores have rows of their own
        torch._functorch.config.donated_buffer = False  # the backward is repeated on one forward's results
        row, labels = problem.row, problem.options.get("labels", {})
        shape = (row.batch if labels else None, None, row.seq, row.seq)
        self._mask = create_block_mask(mask_mod(row.pattern, *labels.values()), *shape, problem.d_out.device)
        self._attend = torch.compile(flex_attention, dynamic=False)

    def prebuilt(self, problem: Problem) -> Attend:
        def call() -> Tensor:
            q, k, v = (tensor.transpose(1, 2) for tensor in problem.operands)
            return self._attend(q, k, v, block_mask=self._mask).transpose(1, 2)

        return call


def mask_mod(pattern: str, label: Any = None) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    return {
        "documents": lambda b, h, q, k: (k <= q) & (label[b, q] == label[b, k]),
        "prefix": lambda b, h, q, k: (k <= q) | (label[b, k] != 0),
        "images": lambda b, h, q, k: (k <= q) | ((label[b, q] == label[b, k]) & (label[b, q] >= 0)),
        "chunks": lambda b, h, q, k: (k <= q) & (q // CHUNK == k // CHUNK),
        "sinks": lambda b, h, q, k: (k <= q) & ((k < SINK_KEYS) | (q - k < WINDOW)),
    }[pattern]
