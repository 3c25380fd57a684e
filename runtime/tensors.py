"""What a kernel asks of its tensors, and which views TMA can address."""

import torch

from fmhagen.runtime.module import Interface

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TMA_ALIGNMENT = 16  # bytes, of the pointer and of every stride but the last


def check_tensor(name: str, tensor: object, dtype: torch.dtype, head_dim: int, device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype is not dtype:
        raise ValueError(f"{name} is {tensor.dtype}, and this kernel needs {dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, and q is on {device}")
    shape = tensor.shape
    if len(shape) != 4:
        raise ValueError(f"{name} has shape {tuple(shape)}, and must have four dimensions: (batch, seq, heads, dim)")
    if shape[3] != head_dim:
        raise ValueError(f"{name} has head dim {shape[3]}, and this kernel needs {head_dim}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, and this kernel has no backward: call it under torch.no_grad()")


def check_inputs(interface: Interface, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None) -> None:
    dtype, device = DTYPES[interface.dtype], q.device
    check_tensor("q", q, dtype, interface.head_dim_qk, device)
    check_tensor("k", k, dtype, interface.head_dim_qk, device)
    batch, _, heads_q, _ = q.shape
    batch_k, seq_k, heads_kv, _ = k.shape
    if batch_k != batch:
        raise ValueError(f"k has batch {batch_k}, and q has {batch}")
    if heads_q % heads_kv if heads_kv else heads_q:
        raise ValueError(f"q has {heads_q} heads, which is no multiple of k's {heads_kv}")
    if v is None:
        if not interface.v_is_k:
            raise TypeError("v is missing: only a kernel whose spec has `operands: {v: k}` goes without it")
        return
    check_tensor("v", v, dtype, interface.head_dim_v, device)
    if v.shape != (batch, seq_k, heads_kv, interface.head_dim_v):
        raise ValueError(f"v has shape {tuple(v.shape)}, and k has {tuple(k.shape)}: only the head dim may differ")
    if interface.v_is_k and v.numel() and (v.data_ptr() != k.data_ptr() or _steps(v) != _steps(k)):
        raise ValueError(f"v must be k[..., :{interface.head_dim_v}] or be left out, as this kernel reads V from K")


def check_out(out: torch.Tensor, shape: tuple[int, ...], inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """The view of `out` that the kernel writes. A copy would hide its cost, so there is none."""
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the result has {shape}")
    if not out.numel():
        return out
    view = tma_view(out)
    if view is None:
        raise ValueError(
            f"out cannot be written in place: its last stride must be 1, and its address and other strides multiples "
            f"of {TMA_ALIGNMENT} bytes, but it has strides {out.stride()} and address {out.data_ptr():#x}"
        )
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError(f"out overlaps itself: it has shape {shape} and strides {out.stride()}")
    start, end = _extent(out)
    for name, tensor in inputs.items():
        first, last = _extent(tensor)
        if first < end and start < last:
            raise ValueError(f"out overlaps the memory that {name} spans: give it memory of its own")
    return view


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as TMA can read it: itself if possible, otherwise a copy."""
    view = tma_view(tensor)
    return tensor.clone(memory_format=torch.contiguous_format) if view is None else view


def tma_view(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view of the same elements that TMA can address, if there is one."""
    batch, seq, head, column = tensor.stride()
    if column != 1 or tensor.data_ptr() % TMA_ALIGNMENT:
        return None
    unit = TMA_ALIGNMENT // tensor.itemsize
    if not (batch | seq | head) % unit:
        return tensor
    # Torch leaves any number as the stride of a dimension of size 1. It is never stepped along, but TMA checks it.
    steps = _steps(tensor)
    return None if any(step % unit for step in steps[:3]) else tensor.as_strided(tensor.shape, steps)


def _steps(tensor: torch.Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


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
