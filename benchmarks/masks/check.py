"""Holds results to the limits of `verify`, on some rows of the very first head and of the very last."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.masks.problem import Problem
from fmhagen.bench.workload import visible_pairs
from fmhagen.verify import autograd
from fmhagen.verify.gradient_judge import RELATIVE_L2
from fmhagen.verify.judge import Expected

SPANS, SPAN_ROWS = 6, 48


class Checker:
    """Gradients are judged for a dO that is 0 in every other row."""

    def __init__(self, problem: Problem) -> None:
        inputs, interface = problem.for_reference()
        batch, rows, heads, _ = inputs.q.shape
        count = max(1, min(SPANS, rows // SPAN_ROWS))
        starts = [max(0, rows - SPAN_ROWS) * index // max(1, count - 1) for index in range(count)]
        inputs = replace(inputs, part=[slice(start, min(start + SPAN_ROWS, rows)) for start in starts])
        self._judged, self._places = inputs.judged.unsqueeze(1), [(0, 0), (batch - 1, heads - 1)]
        corners = {place: inputs.sequence(place[0]).head(place[1]) for place in self._places}
        self._outputs = {place: Expected.of(corner, interface) for place, corner in corners.items()}
        self._gradients: dict[tuple[str, int, int], Tensor] = {}  # by the leaf, the sequence and the head
        for (sequence, head), corner in corners.items() if "backward" in problem.row.directions else ():
            upstream = autograd.Upstream(problem.d_out[sequence, None, :, head, None])
            found = autograd.gradients(corner, upstream, interface, interface.head_dim_qk**-0.5)
            for name in "qkv":
                leaf = name if name in problem.leaves else "k"
                key, width = (leaf, sequence, head % problem.leaves[leaf].shape[2]), problem.leaves[leaf].shape[3]
                gradient = pad(found[name][0, :, 0], (0, width - found[name].shape[3]))
                self._gradients[key] = gradient + self._gradients.get(key, 0)

        # No row here hides other keys in one head than in another.
        pairs = heads * visible_pairs(replace(inputs, part=None).head(0), interface)
        qk, v = interface.head_dim_qk, interface.head_dim_v
        self.flops = {"forward": 2 * pairs * (qk + v), "backward": 2 * pairs * (3 * qk + 2 * v)}

    def sparse(self, d_out: Tensor) -> Tensor:
        kept = torch.zeros_like(d_out)
        for sequence, head in self._places:
            kept[sequence, :, head] = d_out[sequence, :, head] * self._judged
        return kept

    def misses(self, out: Tensor) -> list[str]:
        return [
            f"head {head} of sequence {sequence}: {miss}"
            for (sequence, head), expected in self._outputs.items()
            for miss in expected.misses((out.detach()[sequence, :, head] * self._judged)[None, :, None])
        ]

    def gradient_misses(self, gradients: Mapping[str, Tensor]) -> list[str]:
        misses = []
        for (name, sequence, head), wanted in self._gradients.items():
            error = float((gradients[name][sequence, :, head] - wanted).norm() / wanted.norm())
            if not error <= (limit := RELATIVE_L2[torch.bfloat16]):
                misses.append(f"head {head} of sequence {sequence}: d_{name} has error {error:.2e}, over {limit:.0e}")
        return misses
