"""Which views TMA can address, and which are safe to write."""

from collections.abc import Mapping

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TMA_ALIGNMENT = 16  # bytes, of the pointer and of every stride but the last


def writable(out: torch.Tensor, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The view of `out` that the kernel writes. A copy would hide its cost, so there is none."""
    view = tma_view(out)
    if view is None:
        raise ValueError(
            f"out cannot be written in place: its last stride must be 1, and its address and other strides multiples "
            f"of {TMA_ALIGNMENT} bytes, but it has strides {out.stride()} and address {out.data_ptr():#x}"
        )
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError(f"out overlaps itself: it has shape {tuple(out.shape)} and strides {out.stride()}")
    start, end = _extent(out)
    for name, tensor in inputs.items():
        first, last = _extent(tensor)
        if first < end and start < last:
            raise ValueError(f"out overlaps the memory that {name} spans: give it memory of its own")
    return view


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as TMA can read it: itself if possible, otherwise a copy."""
    view = tma_view(tensor)
    return _batched(tensor).clone(memory_format=torch.contiguous_format) if view is None else view


def tma_view(tensor: torch.Tensor) -> torch.Tensor | None:
    """A four-dimensional view of the same elements that TMA can address, if there is one."""
    tensor = _batched(tensor)
    batch, seq, head, column = tensor.stride()
    if column != 1 or tensor.data_ptr() % TMA_ALIGNMENT:
        return None
    unit = TMA_ALIGNMENT // tensor.itemsize
    if not (batch | seq | head) % unit:
        return tensor
    # Torch leaves any number as the stride of a dimension of size 1. It is never stepped along, but TMA checks it.
    strides = steps(tensor)
    return None if any(stride % unit for stride in strides[:3]) else tensor.as_strided(tensor.shape, strides)


def steps(tensor: torch.Tensor) -> list[int]:
    """The strides, with 0 for those that are never stepped along."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _batched(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 4 else tensor.unsqueeze(0)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses from the tensor's first byte to just past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether some dimension fails to step past all that the dimensions of smaller stride span."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
