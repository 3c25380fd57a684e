"""The quickest way to a new tensor."""

from collections.abc import Callable

import torch

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # shape, strides, dtype

# What Inductor's code allocates with. It takes half the time of torch.empty, but knows only the current GPU.
_ON_CURRENT_GPU: Allocate | None = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cuda", None)
_current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)  # with no set-up


def allocator_on(device: torch.device) -> Allocate:
    """It serves until the current GPU changes."""
    if _ON_CURRENT_GPU and device.index is not None and device.index == _current_gpu():
        return _ON_CURRENT_GPU
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
