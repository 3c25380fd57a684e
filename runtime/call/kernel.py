"""A loaded kernel: check the tensors, allocate the results, launch."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from fmhagen.runtime.call import checks, dropout
from fmhagen.runtime.call.allocation import Allocate, allocator_on
from fmhagen.runtime.call.memo import Memo, Prepared, Resize
from fmhagen.runtime.call.recipe import Recipe, recipe_for, with_copies
from fmhagen.runtime.call.resize import resizer
from fmhagen.runtime.call.tensors import Tensors, check_apart, check_memory, gather
from fmhagen.runtime.interface import Interface, Sizes
from fmhagen.runtime.partial import Partial

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | Partial
Call = Callable[[Tensors, float | None], Any]  # takes the tensors and the scale, and gives a Result


@dataclass(frozen=True, eq=False)
class Loaded:
    """A module of either direction, with its library."""

    name: str
    interface: Interface = field(repr=False)
    launch: Callable[..., None] = field(repr=False)  # a library's entry point: see entry.c
    sm_counts: Mapping[torch.device, int] = field(repr=False)  # of each device that can run it
    emulated: bool = False
    allocator: Callable[[torch.device], Allocate] = field(default=allocator_on, repr=False)
    spec_keys: Mapping[str, str] = field(default_factory=dict, repr=False)  # see checks.check_tensors
    _recipes: Memo[Recipe] = field(default_factory=Memo, init=False, repr=False)

    def limited_to(self, sm_count: int) -> Self:
        """The same kernel on at most `sm_count` CTAs, so that small inputs give each CTA many tiles."""
        return replace(self, sm_counts={device: min(count, sm_count) for device, count in self.sm_counts.items()})

    def _check(self, given: Tensors) -> tuple[Sizes, int]:
        """The sizes of a call, and the SM count of its GPU."""
        checks.check_dense("q", given.get("q"))
        device = given["q"].device
        if device not in self.sm_counts and device.type != "meta":
            raise ValueError(f"q is on {device}, and {self.name} runs on {' or '.join(map(str, self.sm_counts))}")
        return checks.check_tensors(self.interface, given, self.spec_keys), self.sm_counts.get(device, 0)


@dataclass(frozen=True, eq=False)
class Kernel(Loaded):
    """Attention as one spec describes it. Calling it is the public interface; the rest serves fmhagen itself."""

    drops: bool = field(init=False, repr=False)  # torch.compile cannot read the interface
    _resizers: dict[object, Resize[Recipe]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "drops", self.interface.drops)

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor | None = None,
        *,
        scale: float | None = None,
        return_lse: bool = False,
        num_splits: int | None = None,
        dropout_p: float = 0.0,
        **tensors: torch.Tensor | Mapping[str, torch.Tensor] | None,
    ) -> Result:
        """softmax(scale * q @ k.T) @ v on (batch, seq, heads, dim) tensors, queued on torch's current stream.

        `scale` defaults to 1 / sqrt(q's head dim). With `return_lse` the result is (out, lse), where lse is
        (batch, heads, seq) in fp32. A kernel with `normalize: false` returns a Partial. `tensors` are `out`, and those
        that the spec asks for.
        """
        if dropout_p or (self.drops and dropout.KEY not in tensors):
            checks.check_dense("q", q)
            tensors[dropout.KEY] = dropout.draw(dropout_p, q.device)
        given = gather(q=q, k=k, v=v, **tensors) if tensors or k is None or v is None else {"q": q, "k": k, "v": v}
        return self.call(given, scale, return_lse, num_splits)

    def call(self, given: Tensors, scale: float | None, return_lse: bool, num_splits: int | None) -> Result:
        return self.run(self._recipes.recall(self.recipe, given, (return_lse, num_splits)), given, scale)

    def recipe(self, given: Tensors, options: tuple[bool, int | None]) -> Prepared[Recipe]:
        """Check a call. `options` are return_lse and num_splits."""
        sizes, sm_count = self._check(given)
        checks.check_options(self.interface, *options)
        recipe = recipe_for(self.interface, given, sizes, sm_count, *options)
        if recipe.layouts is None or recipe.copies:
            return Prepared(recipe)
        num_splits = int(options[1] or 0)
        kind = (recipe.device, recipe.returned, num_splits, *given)
        if kind not in self._resizers:
            declared = checks.declarations(self.interface, given, self.spec_keys)
            if any(argument.access == "whole" for argument in declared.values()):
                return Prepared(recipe)
            self._resizers[kind] = resizer(self.interface, {key: declared[key] for key in given}, recipe, num_splits)
        return Prepared(recipe, self._resizers[kind])

    def bound(self, recipe: Recipe) -> Call:
        return functools.partial(self.run, recipe)

    def run(self, recipe: Recipe, given: Tensors, scale: float | None) -> Result:
        """Make a call like the one that `recipe` was checked for. Every call pays for each line here."""
        scale = recipe.scale if scale is None else checks.checked_scale(scale)
        check_memory(given, recipe.reaches)
        inputs, allocate = recipe.inputs(given), self.allocator(recipe.device)
        written: list[Any] = [each and allocate(*each) for each in recipe.allocations]
        if "out" in given:
            written[0] = given["out"]
            torch.autograd.graph.increment_version(written[0])  # autograd may have saved what it held
        if recipe.layouts is None:
            _fill_without_keys(written, self.interface.statistics, given.get("sinks"))
        else:
            if "out" in given:
                check_apart(written[0], zip(self.interface.keys.values(), inputs, strict=False))
            if recipe.copies:
                inputs = with_copies(inputs, recipe.copies)
            self.launch(recipe.layouts, *inputs, *written, scale, recipe.sm_count, *recipe.more_scalars)
            if "k_new" in given:
                torch.autograd.graph.increment_version(inputs[1 : 2 + ("v_new" in given)])

        result: Result = written[0]
        if recipe.returned > 1:
            result = (written[0], written[1]) if recipe.returned == 2 else Partial(*written[:3])
        return result


def meta_kernel(name: str, interface: Interface) -> Kernel:
    """One with no library, which checks a call on meta tensors and gives its results' shapes."""
    return Kernel(name, interface, launch=lambda *_: None, sm_counts={torch.device("meta"): 0})


def _fill_without_keys(results: Sequence[torch.Tensor], names: Sequence[str], sinks: torch.Tensor | None) -> None:
    """With no keys, a row's only logit is its head's sink."""
    out, *statistics = results
    out.zero_()
    logits = torch.full((1, 1), -math.inf, device=out.device) if sinks is None else sinks.unsqueeze(1)
    for name, statistic in zip(names, statistics, strict=True):
        statistic.copy_(logits > -math.inf if name == "row_sum" else logits)
