"""Compile FlashAttention-4 for some paged rows, with no GPU, as `benchmarks.compile_peer` does for dense ones."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.compile_peer import compile_calls
from benchmarks.workloads.case import Case
from benchmarks.workloads.problem import Problem
from benchmarks.workloads.sections import ROWS


def call_with_fake_tensors(forward: Any, case: Case) -> None:
    problem = Problem.of(case, torch.device("meta"))
    lengths = [problem.lengths[name] for name in ("cu_seqlens_q", "seqlens_k", "page_table")]
    tensors = (problem.q, problem.k, problem.v, *lengths)
    with FakeTensorMode():
        q, k, v, starts, keys, table = (torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in tensors)
        longest = {"max_seqlen_q": max(case.query_counts), "max_seqlen_k": max(case.key_counts)}
        forward(q, k, v, cu_seqlens_q=starts, seqused_k=keys, page_table=table, causal=case.causal, **longest)


def main(peer: str, index_path: Path, labels: list[str]) -> None:
    calls = {row.label: functools.partial(call_with_fake_tensors, case=row.case) for row in ROWS if row.label in labels}
    compile_calls(peer, index_path, calls)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
