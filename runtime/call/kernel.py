"""A loaded kernel: check the tensors, allocate the results, launch."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from fmhagen.runtime.call import checks, tensors
from fmhagen.runtime.call.allocation import Allocate, allocator_on
from fmhagen.runtime.call.layout import Layout
from fmhagen.runtime.call.memo import Memo
from fmhagen.runtime.call.recipe import Recipe, recipe_for
from fmhagen.runtime.module import PARAMETER, Interface
from fmhagen.runtime.partial import Partial

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | Partial

NAMES = ("q", "k", "v", "out", "sinks", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "page_table")
_OUT, _SINKS = NAMES.index("out"), NAMES.index("sinks")


@dataclass(frozen=True, eq=False)
class Kernel:
    """Attention as one spec describes it. Calling it is the public interface; the rest serves fmhagen itself."""

    name: str
    interface: Interface = field(repr=False)
    launch: Callable[..., None] = field(repr=False)  # a library's entry point: see entry.c
    sm_counts: Mapping[torch.device, int] = field(repr=False)  # of each device that can run it
    emulated: bool = False
    allocator: Callable[[torch.device], Allocate] = field(default=allocator_on, repr=False)
    _recipes: Memo[Recipe] = field(default_factory=Memo, init=False, repr=False)

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor | None = None,
        *,
        scale: float | None = None,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
        sinks: torch.Tensor | None = None,
        parameters: Mapping[str, torch.Tensor] | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_k: torch.Tensor | None = None,
        seqlens_k: torch.Tensor | None = None,
        page_table: torch.Tensor | None = None,
        num_splits: int | None = None,
    ) -> Result:
        """softmax(scale * q @ k.T) @ v on (batch, seq, heads, dim) tensors, queued on torch's current stream.

        `scale` defaults to 1 / sqrt(q's head dim). With `return_lse` the result is (out, lse), where lse is
        (batch, heads, seq) in fp32. A kernel with `normalize: false` returns a Partial. The arguments from `sinks` on
        are for the specs that ask for them.
        """
        passed = [q, k, v, out, sinks, cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table]
        names = () if parameters is None else append_parameters(passed, parameters)
        return self.run(self._recipes.recall(self.recipe, passed, names, return_lse, num_splits), passed, scale)

    def recipe(self, passed: list[Any], parameters: Sequence[str], return_lse: bool, num_splits: int | None) -> Recipe:
        """Check a call. `passed` holds the tensors of NAMES, and then the parameters."""
        given = by_name(passed, parameters)
        q = passed[0]
        checks.check_dense("q", q)
        if q.device not in self.sm_counts:
            raise ValueError(f"q is on {q.device}, and {self.name} runs on {' or '.join(map(str, self.sm_counts))}")
        checks.check_tensors(self.interface, given)
        checks.check_options(self.interface, return_lse, num_splits)
        return recipe_for(self.interface, _names(parameters), given, return_lse, num_splits, self.sm_counts[q.device])

    def run(self, recipe: Recipe, passed: list[Any], scale: float | None) -> Result:
        """Make a call of the kind that `recipe` was checked for. Every call pays for each line here."""
        scale = recipe.scale if scale is None else checks.checked_scale(scale)
        inputs = recipe.inputs(passed)
        written = [*itertools.starmap(self.allocator(recipe.device), recipe.allocations)]
        if passed[_OUT] is not None:
            written.insert(0, passed[_OUT])
        if recipe.layouts is None:
            _fill_without_keys(written, self.interface.statistics, passed[_SINKS])
        else:
            if passed[_OUT] is not None:
                tensors.check_apart(passed[_OUT], zip(self.interface.inputs, inputs, strict=True))
            if recipe.copies:
                inputs = _with_copies(inputs, recipe.copies)
            self.launch(recipe.layouts, *inputs, *written, *recipe.unused, scale, recipe.sm_count)

        if recipe.returned == 1:
            return written[0]
        return (written[0], written[1]) if recipe.returned == 2 else Partial(*written[:3])

    def limited_to(self, sm_count: int) -> Self:
        """The same kernel on at most `sm_count` CTAs, so that small inputs give each CTA many tiles."""
        return replace(self, sm_counts={device: min(count, sm_count) for device, count in self.sm_counts.items()})


def append_parameters(passed: list[Any], parameters: Mapping[str, torch.Tensor]) -> tuple[str, ...]:
    """Returns their names."""
    checks.check_parameters(parameters)
    passed += parameters.values()
    return tuple(parameters)


def by_name(passed: list[Any], parameters: Sequence[str]) -> checks.Tensors:
    return {name: tensor for name, tensor in zip(_names(parameters), passed, strict=True) if tensor is not None}


def _names(parameters: Sequence[str]) -> tuple[str, ...]:
    return (*NAMES, *(f"{PARAMETER}{name}" for name in parameters))


def _with_copies(inputs: Sequence[torch.Tensor], copies: Iterable[tuple[int, Layout]]) -> list[torch.Tensor]:
    inputs = list(inputs)
    for index, layout in copies:
        inputs[index] = inputs[index].as_strided(*layout).clone(memory_format=torch.contiguous_format)
    return inputs


def _fill_without_keys(results: Sequence[torch.Tensor], names: Sequence[str], sinks: torch.Tensor | None) -> None:
    """With no keys, a row's only logit is its head's sink."""
    out, *statistics = results
    out.zero_()
    logits = torch.full((1, 1), -math.inf, device=out.device) if sinks is None else sinks.unsqueeze(1)
    for name, statistic in zip(names, statistics, strict=True):
        statistic.copy_(logits > -math.inf if name == "row_sum" else logits)
