"""FlashAttention-4 on a problem, from libraries compiled ahead of time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from benchmarks import grid, peers
from benchmarks.grid import FA4
from benchmarks.workloads.case import Case, Row
from benchmarks.workloads.problem import Problem

MOST_SEQUENCES = 256  # with more, its front end launches other kernels first, to index the batch


def prepare(rows: Sequence[Row], folder: Path) -> None:
    """What the folder already has is not compiled again."""
    rows = [row for row in rows if FA4 in row.peers]
    peers.prepare([_grid_row(row.case) for row in rows if row.case.layout == "dense"], folder)
    index = peers.index_path(folder, FA4)
    done = peers.read_index(index)["libraries"]
    labels = [row.label for row in rows if row.case.layout == "paged" and row.label not in done]
    peers.compile_labels("benchmarks.workloads.compile_peer", FA4, index, labels)


def contender(folder: Path, label: str, problem: Problem) -> Callable[[], Tensor]:
    """A dense case must have a shape of the dense grid, whose kernels write the LSE too."""
    if problem.case.layout == "dense":
        return cast(Callable[[], Tensor], peers.contender(folder, FA4, _grid_row(problem.case), problem.unpaged(0)))
    launch, lengths = peers.launcher(folder, FA4, label), problem.lengths
    # Its cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k and page_table.
    batch = (lengths["cu_seqlens_q"], None, None, lengths["seqlens_k"], lengths["page_table"])
    unused = peers.UNUSED_ARGUMENTS[FA4][len(batch) :]

    def call() -> Tensor:
        out = torch.empty_like(problem.q)
        launch(problem.q, problem.k, problem.v, out, None, problem.case.head_dim**-0.5, *batch, *unused)
        return out

    return call


def _grid_row(case: Case) -> grid.Row:
    (group,) = case.groups
    return grid.Row(case.head_dim, case.causal, group.keys, group.sequences, *case.heads)
