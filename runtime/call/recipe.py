"""All that can be worked out about a call from the types, shapes and strides of its tensors."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fmhagen.runtime.call import checks, fp8, masks, tensors
from fmhagen.runtime.call.layout import Layout, pack
from fmhagen.runtime.call.splits import splits_for
from fmhagen.runtime.interface import Argument, Interface, Sizes

Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides, dtype

_contiguous = functools.lru_cache(maxsize=256)(Layout.contiguous)


@dataclass(slots=True)  # a frozen one takes five times as long to make
class Recipe:
    """Of a tensor that is passed, a call uses only the address: the kernel sees it with the layout given here."""

    device: torch.device
    sm_count: int
    scale: float  # the default
    more_scalars: tuple[int, ...]  # that follow sm_count
    reaches: Sequence[tensors.Reach]
    inputs: Callable[[tensors.Tensors], Sequence[torch.Tensor]]  # picks the kernel's from those passed, in its order
    copies: tuple[tuple[int, Layout], ...]  # the inputs that the kernel cannot read in place, by their position
    allocations: Sequence[Allocation | None]  # outputs, then scratch; None for one that is passed, or never touched
    layouts: bytes | None  # None where there is nothing to launch: on meta, or as TMA cannot describe an empty tensor
    returned: int  # how many tensors: out, out and lse, or those of a Partial

    def heads_first(self) -> "Recipe":
        """The same call, with the `out` that it allocates transposed to (batch, heads, seq, dim)."""
        out, *others = self.allocations
        out = out and (*Layout(*out[:2]).heads_first(), out[2])
        return Recipe(  # `dataclasses.replace` takes several times as long
            self.device,
            self.sm_count,
            self.scale,
            self.more_scalars,
            self.reaches,
            self.inputs,
            self.copies,
            [out, *others],
            self.layouts,
            self.returned,
        )


def recipe_for(
    interface: Interface,
    given: tensors.Tensors,
    sizes: Sizes,
    sm_count: int,
    return_lse: bool = False,
    num_splits: int | None = None,
) -> Recipe:
    """`given` has passed the checks, which found its `sizes`."""
    keys = [interface.keys[name] for name in interface.inputs]
    reaches = tensors.reaches_of(given)
    launches = sizes["batch"] > 0 and all(given[key].numel() for key in keys if key in given) and not given["q"].is_meta
    if interface.host_splits and launches:
        sizes = {**sizes, "splits": int(num_splits or splits_for(interface, sizes, sm_count))}
    if interface.sizes and launches:
        sizes = interface.with_scratch(sizes, sm_count, int(num_splits or 0))

    layouts: list[Layout] = []
    copies: dict[int, Layout] = {}
    allocations: list[Allocation | None] = []
    for index, (name, argument) in enumerate(interface.arguments.items()):
        if name in fp8.SCALES:
            count = (name in given and fp8.scale_count(given[name], sizes[fp8.SCALES[name]])) or 1
            if count > 1 and not given[name].is_contiguous():
                copies[index] = Layout.of(given[name])
            layouts.append(Layout.contiguous(count))
        elif argument.role == "input" and keys[index] not in given:
            layouts.append(layouts[keys.index("lse")])  # for a d_lse of zeros
        elif name == masks.KEY:
            seen = checks.mask_layout(given[name], sizes)
            if seen.strides[-1] != 1:
                copies[index] = seen
            layouts.append(Layout.contiguous(*seen.shape) if index in copies else seen)
        elif argument.role == "input":
            if not (layout := tensors.in_place(given[keys[index]], argument)):
                copies[index] = tensors.layout_of(given[keys[index]], argument)
            layouts.append(layout or Layout.contiguous(*copies[index].shape))
        elif name in given:
            allocations.append(None)
            layouts += [tensors.writable_layout(name, given[name], argument)] if launches else []
        elif launches or argument.role == "output":
            new = _contiguous(*argument.shape(sizes))
            if (source := interface.gradients.get(name)) and source != masks.KEY:
                new = Layout.ordered_as(new.shape, given[source].stride())
            untouched = is_split(interface, argument) and sizes["splits"] == 1
            allocations.append(None if untouched else (*new, tensors.DTYPES[argument.dtype]))
            layouts.append(_as_seen(new, argument))
    return Recipe(
        device=given["q"].device,
        sm_count=sm_count,
        scale=interface.head_dim_qk**-0.5,
        more_scalars=(int(num_splits or 0),) * interface.planned,
        reaches=reaches,
        inputs=operator.itemgetter(*keys) if given.keys() >= set(keys) else functools.partial(_any_of, keys),
        copies=tuple(copies.items()),
        allocations=allocations,
        layouts=pack(layouts) if launches else None,
        returned=1 + bool(return_lse) if interface.normalized else 3,
    )


def with_copies(inputs: Sequence[torch.Tensor], copies: Iterable[tuple[int, Layout]]) -> list[torch.Tensor]:
    inputs = list(inputs)
    for index, layout in copies:
        inputs[index] = inputs[index].as_strided(*layout).clone(memory_format=torch.contiguous_format)
    return inputs


def _any_of(keys: Sequence[str], given: tensors.Tensors) -> list[Any]:
    return [given.get(key) for key in keys]


def _as_seen(layout: Layout, argument: Argument) -> Layout:
    """That of a new tensor, as the kernel counts the dimensions."""
    if not argument.packed:
        return layout
    return Layout.contiguous(1, *layout.shape) if argument.access == "whole" else layout.batched()


def is_split(interface: Interface, argument: Argument) -> bool:
    """Whether it is the splits' scratch, of which a kernel with one split reads only the shape."""
    return interface.decode and str(argument.dims[0]).startswith("splits")
