"""Which views TMA can address, and which are safe to write."""

from collections.abc import Iterable

import torch

from fmhagen.runtime.call.layout import Layout

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TMA_ALIGNMENT = 16  # bytes, of the pointer and of every stride but the last


def writable_layout(out: torch.Tensor) -> Layout:
    """How the kernel writes `out`. A copy would hide its cost, so there is none."""
    layout = tma_layout(out)
    if layout is None:
        raise ValueError(
            f"out cannot be written in place: its last stride must be 1, and its address and other strides multiples "
            f"of {TMA_ALIGNMENT} bytes, but it has strides {out.stride()} and address {out.data_ptr():#x}"
        )
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError(f"out overlaps itself: it has shape {tuple(out.shape)} and strides {out.stride()}")
    return layout


def check_apart(out: torch.Tensor, inputs: Iterable[tuple[str, torch.Tensor]]) -> None:
    start, end = _extent(out)
    for name, tensor in inputs:
        first, last = _extent(tensor)
        if first < end and start < last:
            raise ValueError(f"out overlaps the memory that {name} spans: give it memory of its own")


def tma_layout(tensor: torch.Tensor) -> Layout | None:
    """Four dimensions in which TMA can address the tensor where it is, if it can."""
    layout = operand_layout(tensor)
    batch, seq, head, column = layout.strides
    if column != 1 or tensor.data_ptr() % TMA_ALIGNMENT:
        return None
    unit = TMA_ALIGNMENT // tensor.itemsize
    if not (batch | seq | head) % unit:
        return layout
    # Torch leaves any number as the stride of a dimension of size 1. It is never stepped along, but TMA checks it.
    strides = layout.steps()[:3]
    return None if any(stride % unit for stride in strides) else Layout(layout.shape, (*strides, 1))


def operand_layout(tensor: torch.Tensor) -> Layout:
    """Packed sequences get a batch of 1."""
    layout = Layout.of(tensor)
    return layout if tensor.dim() == 4 else layout.batched()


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
