"""A call's tensors: which views a kernel can read where they are, and which are safe to write."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fmhagen.runtime.call.layout import Layout
from fmhagen.runtime.hardware import ELEMENTS
from fmhagen.runtime.interface import Argument, member_key

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, element.torch) for name, element in ELEMENTS.items()}
TMA_ALIGNMENT = 16  # bytes, of the pointer and of every stride but the last

Tensors = Mapping[str, torch.Tensor]
"""Those of one call, by `Interface.keys`. Until the checks have passed they are whatever the caller gave."""

Reach = tuple[str, int, int]
"""How much of its storage a tensor uses, from its offset on: its key, a count of elements, and their size."""


def gather(**keywords: Any) -> Tensors:
    """Leaves out None, and gives each member of a dict a key of its own."""
    given = {}
    for keyword, value in keywords.items():
        if value is None:
            continue
        if type(value) is torch.Tensor or not isinstance(value, Mapping):
            given[keyword] = value
        else:
            given.update({member_key(keyword, member): tensor for member, tensor in value.items()})
    return given


def layout_of(tensor: torch.Tensor, argument: Argument) -> Layout:
    """As the kernel counts the dimensions."""
    return Layout.of(tensor).batched() if argument.packed else Layout.of(tensor)


def in_place(tensor: torch.Tensor, argument: Argument) -> Layout | None:
    """The layout in which the kernel can address the tensor where it is, if it can."""
    layout, aligned = layout_of(tensor, argument), tensor.data_ptr() % TMA_ALIGNMENT == 0
    match argument.access:
        case "tma":
            return _tma_layout(layout, TMA_ALIGNMENT // tensor.itemsize) if aligned else None
        case "rows":
            return layout if layout.strides[-1] == 1 else None
        case "whole":
            return Layout.contiguous(*layout.shape) if aligned and tensor.is_contiguous() else None


def writable_layout(name: str, out: torch.Tensor, argument: Argument) -> Layout:
    """How the kernel writes a tensor. A copy would hide its cost, so there is none."""
    layout = in_place(out, argument)
    if layout is None:
        raise not_in_place(f"{name} cannot be written in place", out)
    if overlaps_itself(out):
        raise ValueError(f"{name} overlaps itself: it has shape {tuple(out.shape)} and strides {out.stride()}")
    return layout


def not_in_place(fault: str, tensor: torch.Tensor) -> ValueError:
    return ValueError(
        f"{fault}: its last stride must be 1, and its address and other strides multiples of {TMA_ALIGNMENT} bytes, "
        f"but it has strides {tensor.stride()} and address {tensor.data_ptr():#x}"
    )


def reaches_of(given: Tensors) -> list[Reach]:
    """For `check_memory`. A subclass that wraps other tensors claims a storage, but at no address."""
    holding = {key: tensor for key, tensor in given.items() if tensor.numel() and not tensor.is_meta}
    for key, tensor in holding.items():
        if tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize:
            raise _no_memory(key)
    return [(key, span_of(tensor.shape, tensor.stride()), tensor.itemsize) for key, tensor in holding.items()]


def check_memory(given: Tensors, reaches: Iterable[Reach]) -> None:
    """A storage can shrink under its tensor, as FSDP frees a weight, with no change to shape or strides."""
    for key, span, itemsize in reaches:
        tensor = given[key]
        if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * itemsize:
            raise _no_memory(key)


def _no_memory(key: str) -> ValueError:
    return ValueError(
        f"{key} has no memory for all of its values: its storage was freed or shrunk, "
        "or it only stands for another tensor"
    )


def check_apart(out: torch.Tensor, inputs: Iterable[tuple[str, torch.Tensor | None]]) -> None:
    start, end = _extent(out)
    for name, tensor in inputs:
        if tensor is None:  # a scale that is left out
            continue
        first, last = _extent(tensor)
        if first < end and start < last:
            raise ValueError(f"out overlaps the memory that {name} spans: give it memory of its own")


def _tma_layout(layout: Layout, unit: int) -> Layout | None:
    """`unit` is what every stride but the last must be a multiple of."""
    if layout.strides[-1] != 1:
        return None
    if not math.gcd(*layout.strides[:-1]) % unit:
        return layout
    # Torch leaves any number as the stride of a dimension of size 1. It is never stepped along, but TMA checks it.
    strides = layout.steps()[:-1]
    return None if math.gcd(*strides) % unit else Layout(layout.shape, (*strides, 1))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses from the tensor's first byte to just past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    return start, start + span_of(tensor.shape, tensor.stride()) * tensor.itemsize


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last."""
    span: int = 1 + sum(map(operator.mul, shape, strides)) - sum(strides)
    return span


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether some dimension fails to step past all that the dimensions of smaller stride span."""
    if tensor.is_contiguous():
        return False
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
