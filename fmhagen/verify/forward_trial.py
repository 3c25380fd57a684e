"""The trial of a forward kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.interface import Interface
from fmhagen.runtime.partial import Partial, merge
from fmhagen.verify.inputs import Arguments, Inputs, keywords
from fmhagen.verify.judge import Expected
from fmhagen.verify.trial import Trial


def splits_keys(interface: Interface) -> bool:
    return interface.decode or interface.planned


class ForwardTrial(Trial):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, kernel.interface)
        self.kernel = self._watched(kernel)
        self.split_counts = (1, 2) if splits_keys(self.interface) else (None,)  # each way in which rows can leave

    def call(self, arguments: Arguments, ctas: int | None = None, **options: Any) -> tuple[torch.Tensor, ...]:
        kernel = self.kernel.limited_to(ctas) if ctas else self.kernel
        passed = keywords(arguments, self.interface)
        result = kernel(**passed, **options, return_lse="lse" in self.interface.tensors)
        tensors = result if isinstance(result, tuple) else (result,)
        self.require(passed.get("out", tensors[0]) is tensors[0], "the result is not the tensor passed as out")
        return tuple(tensor.unsqueeze(0) for tensor in tensors) if self.interface.varlen else tuple(tensors)

    def check(self, inputs: Inputs, note: str = "", arguments: Arguments | None = None, **options: Any) -> torch.Tensor:
        """Returns the normalized output."""
        if splits_keys(self.interface) and options.get("num_splits") is None:
            self._check_split(inputs, note, arguments, options)
        label = self.label(inputs, note, options)
        result = self.call(arguments or self.lay_out(inputs), **options)
        return self.judge(inputs, self.normalized([result], label), label, options.get("scale"))

    def normalized(self, results: Sequence[Sequence[torch.Tensor]], label: str) -> Sequence[torch.Tensor]:
        """The output and any LSE, from one call of any kernel or from several that return Partials."""
        if self.interface.normalized:
            return results[0]
        parts = [Partial(*result) for result in results]
        agree = all(torch.equal(part.row_sum == 0, part.row_max.isneginf()) for part in parts)
        self.require(agree, f"{label}: row_max is not -inf exactly where row_sum is 0")
        return merge(parts)

    def judge(
        self, inputs: Inputs, result: Sequence[torch.Tensor], label: str, scale: float | None = None
    ) -> torch.Tensor:
        expected = Expected.of(inputs, self.interface, scale)
        if inputs.part:
            result = _only_rows(inputs.judged, *result)
        out = result[0].clone()
        if out.shape != expected.out.shape:
            self.misses.append(f"{label}: out has shape {tuple(out.shape)}, not {tuple(expected.out.shape)}")
        else:
            self.worst_error = max(self.worst_error, expected.relative_error(out))
            self.misses += [f"{label}: {miss}" for miss in expected.misses(*result)]
        self.check_guards(label)
        return out

    def _check_split(self, inputs: Inputs, note: str, arguments: Arguments | None, options: dict[str, Any]) -> None:
        """Rows leave another way when the keys are split, which by default a small case's are not."""
        with self.keeping_inputs():
            self.check(inputs, note, arguments, **options | {"num_splits": 2})
        if arguments and "out" in arguments:
            arguments["out"].fill_(math.nan)


def _only_rows(judged: torch.Tensor, out: torch.Tensor, *lse: torch.Tensor) -> list[torch.Tensor]:
    """The other rows become 0, as the reference leaves them, but any NaN stays."""
    return [out * judged.view(-1, 1, 1), *(each.where(judged | each.isnan(), 0) for each in lse)]
