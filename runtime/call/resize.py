"""The recipe of a call that differs from a checked one only in its extents and strides.

A growing cache or a ragged batch makes such a call at every step, so each kind of call gets a function of its own, with
no loop in it. This serves the usual call, whose tensors are not empty and are read in place. It declines any other,
which then goes through the checks, so it words no error.
"""

import dataclasses
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fmhagen.runtime import arithmetic
from fmhagen.runtime.call import checks, fp8, masks, splits
from fmhagen.runtime.call.layout import Layout, fields_of
from fmhagen.runtime.call.memo import Resize
from fmhagen.runtime.call.recipe import Recipe, is_split
from fmhagen.runtime.call.script import Script, listed
from fmhagen.runtime.call.tensors import DTYPES, TMA_ALIGNMENT, overlaps_itself
from fmhagen.runtime.interface import Argument, Interface


def resizer(interface: Interface, declared: Mapping[str, Argument], like: Recipe, num_splits: int) -> Resize[Recipe]:
    """`declared` has the tensors of a forward call, in its order, and `like` is its recipe.

    The function takes calls with the keys, types, device and ranks of that one.
    """
    writer = _Writer(interface, like.sm_count, num_splits)
    writer.read(declared)
    return writer.finish(like)


class _Writer:
    """Its tensors, extents and strides are expressions of the script."""

    def __init__(self, interface: Interface, sm_count: int, num_splits: int) -> None:
        self._interface, self._sm_count, self._num_splits = interface, sm_count, num_splits
        self._script = Script("given", "shapes")
        self._sizes: dict[str, str] = {}
        self._layouts = dict.fromkeys(fp8.SCALES, Layout.contiguous(1))  # by key, as the kernel sees them
        self._reaches: list[str] = []

    def read(self, declared: Mapping[str, Argument]) -> None:
        interface, script, sizes = self._interface, self._script, self._sizes
        tensors = dict(zip(declared, script.unpack("given.values()", len(declared)), strict=True))
        for (key, argument), shape in zip(declared.items(), script.unpack("shapes", len(declared)), strict=True):
            if key in fp8.SCALES:
                self._read_scale(key, argument, tensors[key])
            elif key != masks.KEY:
                self._read_tensor(key, argument, tensors[key], shape)
        if interface.v_is_k and "v" in declared:
            script.require(f"{tensors['v']}.data_ptr() == {tensors['k']}.data_ptr()")
            script.require(f"{listed(self._layouts['v'].strides)} == {listed(self._layouts['k'].strides)}")
        written = [key for key in ("out", *"kv" * interface.appends) if key in declared]
        script.require(*(f"not {script.call(overlaps_itself, tensors[key])}" for key in written))

        self._check(checks.check_heads, sizes["heads_q"], sizes["heads_kv"])
        if interface.page:
            self._check(checks.check_pages, interface.page, sizes["page_size"], sizes["max_pages"])
        if interface.rotary:
            self._check(checks.check_rotary, sizes["rotary_pairs"], interface.head_dim_qk)
        if interface.patterned:
            named = script.let(f"{{{', '.join(f'{script.constant(dim)}: {size}' for dim, size in sizes.items())}}}")
            self._check(checks.check_positions, named, {})
            if masks.KEY in declared:
                self._read_mask(declared[masks.KEY], tensors[masks.KEY], named)

    def _check(self, check: Callable[..., None], *arguments: object) -> None:
        self._script.add(f"try: {self._script.call(check, *arguments)}", "except ValueError: return None")

    def _read_tensor(self, key: str, argument: Argument, tensor: str, shape: str) -> None:
        script, dims, itemsize = self._script, argument.caller_dims, DTYPES[argument.dtype].itemsize
        extents = script.unpack(shape, len(dims))
        *strides, last = script.unpack(f"{tensor}.stride()", len(dims))
        script.require(f"{last} == 1", *map(self._condition_on, dims, extents))
        extents = tuple(str(dim) if isinstance(dim, int) else each for dim, each in zip(dims, extents, strict=True))
        self._add_reach(key, itemsize, extents, strides)
        if argument.access == "tma":
            script.require(f"not {tensor}.data_ptr() % {TMA_ALIGNMENT}")
            script.require(*(f"not {stride} % {TMA_ALIGNMENT // itemsize}" for stride in strides))
        layout = _layout(extents, (*strides, 1))
        self._layouts[key] = layout.batched() if argument.packed else layout

    def _condition_on(self, dim: int | str, extent: str) -> str:
        """The first tensor to have a dimension gives it its size."""
        if isinstance(dim, int):
            return f"{extent} == {dim}"
        name = dim.removesuffix(" + 1")
        size = extent if name == dim else self._script.let(f"{extent} - 1")
        first = self._sizes.setdefault(name, size)
        return f"{size} > 0" if first == size else f"{size} == {first}"

    def _read_scale(self, key: str, argument: Argument, scale: str) -> None:
        count = self._script.let(self._script.call(fp8.scale_count, scale, self._sizes[fp8.SCALES[key]]))
        self._script.require(count, f"{count} == 1 or {scale}.is_contiguous()")
        self._add_reach(key, DTYPES[argument.dtype].itemsize, [count], [])
        self._layouts[key] = _layout([count], [1])

    def _read_mask(self, argument: Argument, mask: str, sizes: str) -> None:
        script = self._script
        layout = script.let(script.call(masks.layout_of, mask, sizes))
        script.require(layout)
        extents, strides = script.unpack(f"{layout}.shape", 4), script.unpack(f"{layout}.strides", 4)
        script.require(f"{strides[-1]} == 1")
        self._add_reach(masks.KEY, DTYPES[argument.dtype].itemsize, extents, strides[:-1])
        self._sizes.update(zip((*masks.DIMS, "positions"), extents, strict=True))
        self._layouts[masks.KEY] = _layout(extents, strides)

    def _add_reach(self, key: str, itemsize: int, extents: Sequence[str], strides: Sequence[str]) -> None:
        """`strides` leave out the last, which is 1."""
        steps = (f"({extent} - 1) * {stride}" for extent, stride in zip(extents, strides, strict=False))
        self._reaches.append(listed([self._script.constant(key), " + ".join([*steps, extents[-1]]), itemsize]))

    def finish(self, like: Recipe) -> Resize[Recipe]:
        interface, script = self._interface, self._script
        self._sizes |= {"sm_count": str(self._sm_count), "num_splits": str(self._num_splits)}
        if interface.host_splits:
            self._sizes["splits"] = str(self._num_splits or self._quickest_splits())
        for name, text in interface.sizes.items():
            self._sizes[name] = self._size(text)
        allocations = [
            "None" if name in self._layouts else self._allocation(name, argument)
            for name, argument in interface.arguments.items()
            if argument.role != "input"
        ]
        fields = [field for key in interface.keys.values() for field in fields_of(self._layouts[key])]
        changed = {
            "reaches": listed(self._reaches),
            "allocations": listed(allocations),
            "layouts": self._packed(fields),
        }
        values = (
            changed.get(each.name) or script.constant(getattr(like, each.name)) for each in dataclasses.fields(like)
        )
        return script.returning(script.call(Recipe, *values))

    def _packed(self, fields: Sequence[int | str]) -> str:
        """Each run of plain numbers is packed ahead."""
        form, arguments = "=", []
        for is_number, run in itertools.groupby(map(str, fields), str.isdigit):
            if is_number:
                ahead = b"".join(struct.pack("q", int(number)) for number in run)
                form += f"{len(ahead)}s"
                arguments.append(self._script.constant(ahead))
            else:
                form += f"{len(names := list(run))}q"
                arguments += names
        return self._script.call(struct.Struct(form).pack, *arguments)

    def _size(self, formula: int | str) -> str:
        return self._script.let(arithmetic.printed(str(formula), self._sizes))

    def _quickest_splits(self) -> str:
        counts = map(self._size, splits.tile_counts(self._interface, self._sm_count))
        return self._script.let(self._script.call(splits.quickest, *counts, self._sm_count))

    def _allocation(self, name: str, argument: Argument) -> str:
        shape, strides = [self._size(dim) for dim in argument.dims], ["1"]
        for extent in reversed(shape[1:]):
            step = extent if extent.isdigit() else f"({extent} or 1)"
            strides.insert(0, self._script.let(step if strides[0] == "1" else f"{strides[0]} * {step}"))
        own = _layout(shape[argument.packed :], strides[argument.packed :])
        self._layouts[name] = (
            own.batched() if argument.packed and argument.access != "whole" else _layout(shape, strides)
        )
        allocation = listed([*map(listed, own), self._script.constant(DTYPES[argument.dtype])])
        if is_split(self._interface, argument):
            return f"None if {self._sizes['splits']} == 1 else {allocation}"
        return allocation


def _layout(shape: Sequence[Any], strides: Sequence[Any]) -> Layout:
    """One of expressions, which is batched and padded as one of numbers is."""
    return Layout(tuple(shape), tuple(strides))
