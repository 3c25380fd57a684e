"""Holds an output to the limits of `verify`, on a sample of its sequences and rows, in every head."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.workloads.case import Case
from benchmarks.workloads.problem import Problem
from fmhagen.verify import judge, reference
from fmhagen.verify.inputs import Inputs

MOST_GROUPS = 6
MOST_ROWS = 9

Output = Tensor | dict[int, Tensor]
"""Laid out as the queries are, or as a dense batch for each group's index."""


class Checker:
    def __init__(self, problem: Problem, late: bool = False, fp8_weights: bool = False) -> None:
        """`late` leaves out a sequence's first rows, which see so few keys that they would outweigh the rest.

        `fp8_weights` gives the limits of a kernel with `q_dtype`.
        """
        self.problem = problem
        groups = problem.case.groups
        used = [index for index, group in enumerate(groups) if group.queries]
        chosen = {*_spread_over(used, MOST_GROUPS), max(used, key=lambda index: groups[index].queries)}
        self.samples: list[tuple[int, int, list[int], judge.Expected]] = []
        for index in sorted(chosen):
            queries = groups[index].queries
            rows = _spread_over(range(queries // MOST_ROWS if late else 0, queries), MOST_ROWS)
            for sequence in _spread_over(range(groups[index].sequences), 2):
                inputs = problem.unpaged(index, slice(sequence, sequence + 1))
                self.samples.append((index, sequence, rows, _expected(inputs, rows, problem.case, fp8_weights)))

    def misses(self, out: Output) -> list[str]:
        """A dict is judged on the groups that it has."""
        parts = out if isinstance(out, dict) else {i: self.problem.rows_of(out, i) for i, *_ in self.samples}
        return [
            f"sequence {sequence} of group {index}, on rows {rows}: {miss}"
            for index, sequence, rows, expected in self.samples
            if index in parts
            for miss in expected.misses(parts[index][sequence][rows][None])
        ]


def _spread_over(items: Sequence[int], most: int) -> list[int]:
    """The first, the last, and others evenly between."""
    return sorted({items[place * (len(items) - 1) // (most - 1)] for place in range(most)})


def _expected(inputs: Inputs, rows: list[int], case: Case, fp8_weights: bool) -> judge.Expected:
    q, k, v = inputs
    diagonal = torch.tensor(rows, device=q.device)[:, None] + k.shape[1] - q.shape[1]
    hidden = (torch.arange(k.shape[1], device=q.device) > diagonal) & case.causal

    def attend(dtype: torch.dtype, fp8_weights: bool = False) -> tuple[Tensor, Tensor]:
        logits = reference.scores_of(q[:, rows].to(dtype), k.to(dtype), case.head_dim**-0.5)
        if case.softcap:
            logits = case.softcap * torch.tanh(logits / case.softcap)
        out, lse, _ = reference.weighted(
            logits.masked_fill(hidden, -math.inf), v.to(dtype), None, fp8_weights=fp8_weights
        )
        return out, lse.mT

    (out, lse), (plain, _) = attend(torch.float64), attend(q.dtype)
    allowed = 2 * judge.largest(plain - out) + judge.rounding_step(judge.largest(out), q.dtype)
    expected = judge.Expected(out, lse, judge.RELATIVE_L2[q.dtype], allowed)
    return expected.with_fp8_weights(attend(torch.float64, fp8_weights=True)[0]) if fp8_weights else expected
