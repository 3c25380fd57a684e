"""GPU memory with nothing mapped on either side, so that any access past its edge faults.

NaN around a tensor shows only the stray reads that reach the result. Torch's allocator hides the others, until the day
that a tensor happens to start or end one of its segments.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any

import torch

from fmhagen.runtime.errors import KernelError

_FENCE_BYTES = 2**26
_SIZE_STEP = 2**22  # a multiple of the driver's granularity


def against_fence(tensor: torch.Tensor, slot: int, at_end: bool) -> torch.Tensor:
    """A copy that starts or ends a mapping. It lasts until the slot is used again."""
    memory = _mapping(tensor.device, slot, _SIZE_STEP * math.ceil(tensor.nbytes / _SIZE_STEP))
    place = memory[len(memory) - tensor.nbytes :] if at_end else memory[: tensor.nbytes]
    return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@functools.cache
def _mapping(device: torch.device, slot: int, size: int) -> torch.Tensor:
    """A few megabytes, which stay mapped until the process ends."""
    if device.type != "cuda":  # a model of a kernel, under test
        return torch.empty(size, dtype=torch.uint8, device=device)
    from cuda.bindings import driver

    kind = driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access = driver.CUmemAccessDesc()
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (kind.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index

    address = int(_checked(driver.cuMemAddressReserve(size + 2 * _FENCE_BYTES, 0, 0, 0))) + _FENCE_BYTES
    _checked(driver.cuMemMap(address, size, 0, _checked(driver.cuMemCreate(size, kind, 0)), 0))
    _checked(driver.cuMemSetAccess(address, size, [access], 1))
    array = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)
    assert memory.data_ptr() == address, "a copy would have no fence"
    return memory


def _checked(reply: tuple[Any, ...]) -> Any:
    """The driver replies with a status, and then any result."""
    if int(reply[0]):
        raise KernelError(f"the CUDA driver cannot map fenced memory: {reply[0]!r}")
    return reply[-1]
