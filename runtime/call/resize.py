"""The recipe of a call that differs from a checked one only in its extents and strides.

A growing cache or a ragged batch makes such a call at every step. This serves the usual one, whose tensors are not
empty and are read in place. It declines any other, which then goes through the checks, so it words no error.
"""

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fmhagen.runtime import arithmetic
from fmhagen.runtime.call import checks, masks
from fmhagen.runtime.call.layout import MOST_DIMS, Layout, fields_of
from fmhagen.runtime.call.memo import Shapes
from fmhagen.runtime.call.recipe import Allocation, Recipe, is_split
from fmhagen.runtime.call.splits import splits_for
from fmhagen.runtime.call.tensors import DTYPES, TMA_ALIGNMENT, Tensors, overlaps_itself, span_of
from fmhagen.runtime.interface import Argument, Interface

_SMALL = tuple(range(MOST_DIMS + 1))  # the ranks, with 0 and 1


class Resizer:
    """Reads a call into one list of numbers: `_SMALL`, then the extents and strides of each tensor, given or new.

    Where each lies is known ahead, so a check of all the tensors, or their layouts, take one pick from that list. Each
    of `_SMALL` is its own place, so a Layout of places is batched and padded as any other.
    """

    def __init__(self, interface: Interface, declared: Mapping[str, Argument], like: Recipe, num_splits: int) -> None:
        """`declared` has the tensors of a forward call, in its order, and `like` is its recipe."""
        self._interface, self._like, self._num_splits = interface, like, num_splits
        arguments = {interface.keys[name]: argument for name, argument in interface.arguments.items()}
        new = {key: argument for key, argument in arguments.items() if key not in declared}
        self._masked = masks.KEY in declared
        declared = {key: argument for key, argument in declared.items() if key != masks.KEY}
        later = {key: arguments[key].dims for key in (*[masks.KEY] * self._masked, *new)}
        places = _places({key: each.caller_dims for key, each in declared.items()} | later)
        self._plan_checks(declared, places)
        self._plan_allocations(new)

        for key, argument in arguments.items():
            if argument.packed and key in declared:
                places[key] = places[key].batched()
            elif argument.packed and argument.access != "whole":
                places[key] = Layout(places[key].shape, (0, *places[key].strides[1:]))
        fields = [place for key in arguments for place in fields_of(places[key])]
        self._fields, self._pack = _picker(fields), struct.Struct(f"{len(fields)}q").pack

    def _plan_checks(self, declared: Mapping[str, Argument], places: Mapping[str, Layout]) -> None:
        named: dict[str, int] = {}  # the place where each dimension is first met
        twins: list[tuple[int, int]] = []  # places that must hold the same number
        fixed: dict[int, int] = {}  # the numbers that places must hold
        for key, argument in declared.items():
            fixed[places[key].strides[-1]] = 1
            for dim, place in zip(argument.caller_dims, places[key].shape, strict=True):
                if isinstance(dim, int):
                    fixed[place] = dim
                elif named.setdefault(dim, place) != place:
                    twins.append((named[dim], place))
        self._v_is_k = self._interface.v_is_k and "v" in declared
        if self._v_is_k:
            twins += zip(places["k"].strides, places["v"].strides, strict=True)
        self._names, self._extents = tuple(named), _picker(list(named.values()))
        self._bounds = [(dim, dim.removesuffix(" + 1")) for dim in named if dim.endswith(" + 1")]
        self._firsts, self._seconds = (_picker([pair[side] for pair in twins]) for side in (0, 1))
        self._fixed, self._required = _picker(list(fixed)), tuple(fixed.values())

        self._tensors = [(key, DTYPES[each.dtype].itemsize, each.access == "tma") for key, each in declared.items()]
        self._tma_strides = _picker(
            [place for key, _, tma in self._tensors if tma for place in places[key].strides[:-1]]
        )
        self._tma_unit = TMA_ALIGNMENT // min((size for _, size, tma in self._tensors if tma), default=1)

    def _plan_allocations(self, new: Mapping[str, Argument]) -> None:
        dims = {dim for argument in new.values() for dim in argument.dims}
        self._constants: dict[Any, int] = {dim: dim for dim in dims if isinstance(dim, int)}
        self._constants |= {"sm_count": self._like.sm_count, "num_splits": self._num_splits}
        self._splits = self._interface.host_splits
        compound = [dim for dim in dims if isinstance(dim, str) and " " in dim and dim not in self._names]
        self._formulas = [
            *self._interface.formulas().items(),
            *((dim, arithmetic.formula(dim, frozenset(dim.split()))) for dim in compound),
        ]
        self._passed: list[Allocation | None] = [] if "out" in new else [None]
        self._new = [
            (_picker(each.dims), DTYPES[each.dtype], each.packed, is_split(self._interface, each))
            for each in new.values()
        ]

    def recipe(self, given: Tensors, shapes: Shapes) -> Recipe | None:
        """`given` has the keys, types, device and ranks of the checked call. Each new shape pays for each line."""
        numbers, reaches = [*_SMALL], []
        for key, itemsize, tma in self._tensors:
            tensor = given[key]
            address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
            if address <= tensor.storage_offset() * itemsize or (tma and address % TMA_ALIGNMENT):
                return None
            numbers += shape
            numbers += strides
            span = tensor.numel() if tensor.is_contiguous() else span_of(shape, strides)
            reaches.append((key, span, itemsize))
        if (
            self._fixed(numbers) != self._required
            or self._firsts(numbers) != self._seconds(numbers)
            or math.gcd(*self._tma_strides(numbers)) % self._tma_unit
            or (self._v_is_k and given["v"].data_ptr() != given["k"].data_ptr())
            or (self._passed and overlaps_itself(given["out"]))
            or not (sizes := self._sizes(self._extents(numbers)))
        ):
            return None

        if self._masked:
            mask = given[masks.KEY]
            layout = masks.layout_of(mask, sizes)
            if not layout or layout.strides[-1] != 1 or mask.data_ptr() <= mask.storage_offset() * mask.itemsize:
                return None
            sizes |= masks.sizes_of(layout)
            numbers += layout.shape + layout.strides
            reaches.append((masks.KEY, span_of(mask.shape, mask.stride()), mask.itemsize))
        for name, formula in self._formulas:
            sizes[name] = formula(sizes)

        allocations = self._passed.copy()
        for shape_of, dtype, packed, split in self._new:
            shape = shape_of(sizes)
            strides = _dense_strides(shape[1:])
            numbers += shape + strides
            if split and sizes["splits"] == 1:
                allocations.append(None)
            else:
                allocations.append((shape[1:], strides[1:], dtype) if packed else (shape, strides, dtype))
        return self._like.resized(reaches, allocations, self._pack(*self._fields(numbers)))

    def _sizes(self, extents: Sequence[int]) -> dict[str, int] | None:
        """Each dimension of the call, by its text."""
        if 0 in extents:
            return None
        sizes = self._constants.copy()
        sizes.update(zip(self._names, extents, strict=False))
        for dim, name in self._bounds:
            count = sizes[dim] - 1
            if not count or sizes.setdefault(name, count) != count:
                return None
        try:
            checks.check_sizes(self._interface, sizes)
        except ValueError:
            return None
        if self._splits:
            sizes["splits"] = self._num_splits or splits_for(self._interface, sizes, self._like.sm_count)
        return sizes


def _places(dims: Mapping[str, Sequence[object]]) -> dict[str, Layout]:
    places = itertools.count(len(_SMALL))
    return {
        key: Layout(tuple(itertools.islice(places, len(each))), tuple(itertools.islice(places, len(each))))
        for key, each in dims.items()
    }


def _picker(keys: Sequence[int | str]) -> Callable[[Any], tuple[int, ...]]:
    """An itemgetter that gives a tuple for any number of keys."""
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda source: (source[keys[0]],) if keys else ()


@functools.lru_cache(maxsize=1024)
def _dense_strides(inner: tuple[int, ...]) -> tuple[int, ...]:
    """They do not depend on the first extent, which changes the most."""
    return Layout.contiguous(1, *inner).strides
