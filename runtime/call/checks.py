"""What a kernel asks of its arguments. Nothing here reads a tensor's values, so nothing waits for the GPU."""

from collections.abc import Mapping

import torch

from fmhagen.runtime.call.layout import Layout
from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.module import PARAMETER, Interface

OPERANDS = ("q", "k", "v", "out")
MAX_SPLITS = 1024

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
_SPEC_KEYS = {
    "sinks": "`softmax: {sink: true}`",
    "cu_seqlens_q": "`batch: varlen`",
    "cu_seqlens_k": "`batch: varlen` and `cache: dense`",
    "seqlens_k": "`cache: padded` or `cache: paged`",
    "page_table": "`cache: paged`",
}

Tensors = Mapping[str, torch.Tensor]


def check_tensors(interface: Interface, given: Tensors) -> None:
    """`given` holds the tensors of a call under the interface's names, with `out` if there is one."""
    _check_names(interface, given)
    for name, tensor in given.items():
        _check_kind(name, tensor, _dtype(interface, name), given["q"].device)
        if name in OPERANDS:
            _check_operand(interface, name, tensor)
    q, k = given["q"], given["k"]
    heads_q, heads_kv = q.shape[-2], k.shape[-2]
    if heads_q % heads_kv if heads_kv else heads_q:
        raise ValueError(f"q has {heads_q} heads, which is no multiple of k's {heads_kv}")
    for name, like in (("v", "k"), ("out", "q")):
        if name in given:
            _check_shape(name, given[name], (*given[like].shape[:-1], interface.head_dim_v), f"to go with {like}")
    for name in interface.per_head:
        _check_shape(name, given[name], (heads_q,), "with one value for each query head")
    _check_sequences(interface, given)
    if interface.v_is_k and "v" in given:
        _check_v_is_k(k, given["v"])


def _check_v_is_k(k: torch.Tensor, v: torch.Tensor) -> None:
    if v.numel() and (v.data_ptr() != k.data_ptr() or Layout.of(v).steps() != Layout.of(k).steps()):
        raise ValueError(f"v must be k[..., :{v.shape[-1]}] or be left out, as this kernel reads V from K")


def check_options(interface: Interface, return_lse: bool, num_splits: int | None) -> None:
    if return_lse and "lse" not in interface.tensors:
        cause = "has `lse: false`" if interface.normalized else "returns a Partial, whose LSE fmhagen.merge gives"
        raise ValueError(f"return_lse cannot be used: this kernel {cause}")
    if num_splits is None:
        return
    if not interface.decode:
        raise ValueError("num_splits needs a spec with `decode: true`")
    if type(num_splits) is not int or not 1 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {num_splits!r}, and must be None or a whole number from 1 to {MAX_SPLITS}")


def check_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}") from None
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError(f"{name} is a sparse or nested tensor, and must be a dense one") from None


def check_parameters(parameters: object) -> None:
    if not isinstance(parameters, Mapping):
        raise TypeError(f"parameters must be a dict of tensors by name, not {type(parameters).__name__}") from None


def checked_scale(scale: float) -> float:
    if type(scale) is not float and (isinstance(scale, torch.Tensor) or not hasattr(scale, "__float__")):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if not abs(scale) <= _LARGEST_FLOAT32:
        raise ValueError(f"scale is {scale}, and must be finite in fp32")
    return float(scale)


def sequence_count(given: Tensors) -> int:
    return given["cu_seqlens_q"].shape[0] - 1 if "cu_seqlens_q" in given else given["q"].shape[0]


def _label(name: str) -> str:
    """The argument as its user wrote it."""
    return f"parameters[{name.removeprefix(PARAMETER)!r}]" if name.startswith(PARAMETER) else name


def _dtype(interface: Interface, name: str) -> torch.dtype:
    if name in OPERANDS:
        return torch.float32 if name == "out" and not interface.normalized else DTYPES[interface.dtype]
    return torch.float32 if name in interface.per_head else torch.int32


def _check_names(interface: Interface, given: Tensors) -> None:
    for name in given:
        if name not in interface.inputs and name not in OPERANDS:
            key = _SPEC_KEYS.get(name, "that name in `softmax.parameters`")
            raise TypeError(f"this kernel takes no {_label(name)}: that needs a spec with {key}")
    if missing := [_label(name) for name in interface.inputs if name not in given]:
        raise TypeError(f"this kernel also needs {' and '.join(missing)}")


def _check_kind(name: str, tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> None:
    check_dense(_label(name), tensor)
    if tensor.dtype is not dtype:
        raise ValueError(f"{_label(name)} is {tensor.dtype}, and this kernel needs {dtype}")
    if tensor.device != device:
        raise ValueError(f"{_label(name)} is on {tensor.device}, and q is on {device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{_label(name)} requires grad, and this kernel has no backward: call it under torch.no_grad()"
        )


def _check_operand(interface: Interface, name: str, tensor: torch.Tensor) -> None:
    paged = name in ("k", "v") and interface.cache == "paged"
    rows = ["tokens"] if name in interface.packed else ["pages", "page_size"] if paged else ["batch", "seq"]
    if tensor.dim() != len(rows) + 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and must be ({', '.join(rows)}, heads, dim)")
    head_dim = interface.head_dim_qk if name in ("q", "k") else interface.head_dim_v
    if tensor.shape[-1] != head_dim:
        raise ValueError(f"{name} has head dim {tensor.shape[-1]}, and this kernel needs {head_dim}")
    if paged and interface.page and (tensor.shape[1] % interface.page or not tensor.shape[1]):
        raise ValueError(f"{name} has pages of {tensor.shape[1]}, and this kernel needs a multiple of {interface.page}")


def _check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...], reason: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{_label(name)} has shape {tuple(tensor.shape)}, and must be {shape} {reason}")


def _check_sequences(interface: Interface, given: Tensors) -> None:
    """Every tensor must agree on the number of sequences."""
    if interface.varlen and (given["cu_seqlens_q"].dim() != 1 or not given["cu_seqlens_q"].numel()):
        raise ValueError(f"cu_seqlens_q has shape {tuple(given['cu_seqlens_q'].shape)}, and must be (batch + 1,)")
    batch = sequence_count(given)
    reason = f"for a batch of {batch}"
    for name, length in (("cu_seqlens_k", batch + 1), ("seqlens_k", batch)):
        if name in given:
            _check_shape(name, given[name], (length,), reason)
    if interface.cache == "paged":
        table = given["page_table"]
        if table.dim() != 2 or table.shape[0] != batch:
            raise ValueError(f"page_table has shape {tuple(table.shape)}, and must be ({batch}, max_pages) {reason}")
        if table.shape[1] * given["k"].shape[1] >= 2**31:
            raise ValueError(f"page_table has {table.shape[1]} pages for a sequence, which makes 2^31 keys or more")
    elif "k" not in interface.packed and given["k"].shape[0] != batch:
        raise ValueError(f"k has batch {given['k'].shape[0]}, and q has {batch}")
