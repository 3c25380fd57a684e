"""A loaded kernel: check the tensors, allocate the results, launch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from fmhagen.runtime import checks, tensors
from fmhagen.runtime.module import PARAMETER, Interface
from fmhagen.runtime.partial import Partial
from fmhagen.runtime.recipe import Recipe, recipe_for
from fmhagen.runtime.tensors import TMA_ALIGNMENT

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | Partial

_NAMES: tuple[str, ...] = ("q", "k", "v", "out", "sinks", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "page_table")
_MAX_RECIPES = 1024


@dataclass(frozen=True, eq=False)
class Kernel:
    """Attention as one spec describes it. Calling it is the public interface; the fields serve verification."""

    name: str
    interface: Interface = field(repr=False)
    launch: Callable[..., None] = field(repr=False)  # takes the interface's tensors, the scale and the SM count
    sm_counts: Mapping[torch.device, int] = field(repr=False)  # of each device that can run it
    emulated: bool = False
    allocate: Callable[..., torch.Tensor] = field(default=torch.empty, repr=False)  # quickest with `size=` by name
    _recipes: dict[object, Recipe] = field(default_factory=dict, init=False, repr=False)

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
        names, passed = _NAMES, [q, k, v, out, sinks, cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table]
        if parameters is not None:
            names += _parameter_names(parameters)
            passed += parameters.values()
        recipe = self._recipe(names, passed, return_lse, num_splits)
        scale = recipe.scale if scale is None else checks.checked_scale(scale)
        if recipe.v_is_k and v is not None:
            checks.check_v_is_k(k, v)

        results = [] if out is None else [out]
        for size, dtype in recipe.results:
            results.append(self.allocate(size=size, dtype=dtype, device=recipe.device))
        if recipe.launches:
            self._launch(recipe, passed, results, out, scale)
        else:
            _fill_without_keys(results, self.interface.statistics, sinks)

        if recipe.partial:
            return Partial(*results)
        return (results[0], results[1]) if return_lse else results[0]

    def limited_to(self, sm_count: int) -> Self:
        """The same kernel on at most `sm_count` CTAs, so that small inputs give each CTA many tiles."""
        return replace(self, sm_counts={device: min(count, sm_count) for device, count in self.sm_counts.items()})

    def _launch(
        self, recipe: Recipe, passed: list[Any], results: list[torch.Tensor], out: torch.Tensor | None, scale: float
    ) -> None:
        arguments = [adapt(passed[place]) if adapt else passed[place] for place, adapt in recipe.inputs]
        arguments += [tensor.unsqueeze(0) for tensor in results] if recipe.packed else results
        if out is not None:
            inputs = zip(self.interface.inputs, recipe.inputs, strict=True)
            arguments[len(recipe.inputs)] = tensors.writable(out, {name: passed[place] for name, (place, _) in inputs})
        for size, dtype in recipe.workspaces:
            arguments.append(self.allocate(size=size, dtype=dtype, device=recipe.device))
        self.launch(*arguments, scale, recipe.sm_count)

    def _recipe(self, names: tuple[str, ...], passed: list[Any], return_lse: bool, num_splits: int | None) -> Recipe:
        """The checks take longer than a small kernel runs, so each kind of call goes through them once."""
        try:
            kinds = [
                None
                if t is None
                else (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.data_ptr() % TMA_ALIGNMENT)
                for t in passed
            ]
            key = (names, return_lse, num_splits, type(num_splits), torch.is_grad_enabled(), *kinds)
            recipe = self._recipes.get(key)
        except (AttributeError, RuntimeError, TypeError):  # some argument is of a kind that the checks will name
            return self._checked_recipe(names, passed, return_lse, num_splits)
        if recipe is None:
            if len(self._recipes) >= _MAX_RECIPES:
                self._recipes.clear()
            recipe = self._recipes[key] = self._checked_recipe(names, passed, return_lse, num_splits)
        return recipe

    def _checked_recipe(
        self, names: tuple[str, ...], passed: list[Any], return_lse: bool, num_splits: int | None
    ) -> Recipe:
        given = {name: tensor for name, tensor in zip(names, passed, strict=True) if tensor is not None}
        q = given.get("q")
        if not isinstance(q, torch.Tensor):
            raise TypeError(f"q must be a torch.Tensor, not {type(q).__name__}")
        if q.device not in self.sm_counts:
            raise ValueError(f"q is on {q.device}, and {self.name} runs on {' or '.join(map(str, self.sm_counts))}")
        checks.check_tensors(self.interface, given)
        checks.check_options(self.interface, return_lse, num_splits)
        return recipe_for(self.interface, names, given, num_splits, self.sm_counts[q.device])


def _parameter_names(parameters: Mapping[str, torch.Tensor]) -> tuple[str, ...]:
    if not isinstance(parameters, Mapping):
        raise TypeError(f"parameters must be a dict of tensors by name, not {type(parameters).__name__}")
    return tuple(f"{PARAMETER}{name}" for name in parameters)


def _fill_without_keys(results: Sequence[torch.Tensor], names: Sequence[str], sinks: torch.Tensor | None) -> None:
    """With no keys, a row's only logit is its head's sink."""
    out, *statistics = results
    out.zero_()
    logits = torch.full((1, 1), -math.inf, device=out.device) if sinks is None else sinks.unsqueeze(1)
    for name, statistic in zip(names, statistics, strict=True):
        statistic.copy_(logits > -math.inf if name == "row_sum" else logits)
