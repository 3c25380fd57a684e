"""A loaded backward module: check the tensors, allocate the gradients, launch."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fmhagen.runtime.call import checks, masks
from fmhagen.runtime.call.kernel import Loaded
from fmhagen.runtime.call.memo import Prepared
from fmhagen.runtime.call.recipe import Recipe, recipe_for, with_copies
from fmhagen.runtime.call.tensors import Tensors, check_memory


@dataclass(frozen=True, eq=False)
class BackwardKernel(Loaded):
    def call(self, given: Tensors, scale: float | None, deterministic: bool) -> dict[str, Tensor]:
        """The gradient of each floating-point input of the forward, by that input's key. A bias has one only if the
        spec asks.

        `given` has those inputs, with a v even where V is K. It also has the normalized results `out` and `lse`, and
        their gradients `d_out` and, unless it is zero, `d_lse`. Pointwise weights take only `d_out` of those.
        """
        if deterministic and "indices" in self.interface.arguments:
            raise checks.not_deterministic()
        recipe = self._recipes.recall(self.recipe, given, ())
        scale = recipe.scale if scale is None else checks.checked_scale(scale)
        check_memory(given, recipe.reaches)
        allocate = self.allocator(recipe.device)
        written: list[Any] = [each and allocate(*each) for each in recipe.allocations]
        gradients = dict(zip(self.interface.gradients.values(), written, strict=False))
        if recipe.layouts is None:
            _fill_without_scores(gradients, given)
        else:
            inputs = with_copies(recipe.inputs(given), recipe.copies)
            mode = () if self.interface.deterministic else (int(deterministic),)
            self.launch(recipe.layouts, *inputs, *written, scale, recipe.sm_count, *mode)
        if masks.KEY in gradients:
            gradients[masks.KEY] = masks.summed(gradients[masks.KEY], given[masks.KEY])
        return gradients

    def recipe(self, given: Tensors, options: tuple[()] = ()) -> Prepared[Recipe]:
        return Prepared(recipe_for(self.interface, given, *self._check(given)))


def _fill_without_scores(gradients: Tensors, given: Tensors) -> None:
    """With no keys, a row's LSE is its head's sink."""
    for gradient in gradients.values():
        gradient.zero_()
    if "sinks" in given and "d_lse" in given:
        by_head = given["d_lse"].movedim(-2, 0).flatten(1).sum(1)
        gradients["sinks"].copy_(by_head.masked_fill(given["sinks"] == -math.inf, 0))
