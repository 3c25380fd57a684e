"""All that can be worked out about a call from the types, shapes and strides of its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fmhagen.runtime import checks, tensors
from fmhagen.runtime.module import Interface
from fmhagen.runtime.splits import automatic_splits

Allocation = tuple[tuple[int, ...], torch.dtype]
Adapter = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, slots=True)
class Recipe:
    device: torch.device
    sm_count: int
    scale: float  # the default
    inputs: tuple[tuple[int, Adapter | None], ...]  # each one's place among those passed, and what makes it fit
    results: tuple[Allocation, ...]  # out unless it was passed, then the statistics
    workspaces: tuple[Allocation, ...]
    packed: bool  # the kernel gets the results with a leading 1
    partial: bool
    v_is_k: bool
    launches: bool  # TMA cannot describe an empty tensor


def recipe_for(
    interface: Interface, names: Sequence[str], given: checks.Tensors, num_splits: int | None, sm_count: int
) -> Recipe:
    """`given` has passed the checks, and `names` is the order in which later calls will pass such tensors."""
    q = given["q"]
    *leading, seq_q, heads, _ = q.shape
    out = ((*q.shape[:-1], interface.head_dim_v), q.dtype if interface.normalized else torch.float32)
    statistics = [((*leading, heads, seq_q), torch.float32)] * len(interface.statistics)
    launches = checks.sequence_count(given) > 0 and all(given[name].numel() for name in interface.inputs)
    return Recipe(
        device=q.device,
        sm_count=sm_count,
        scale=interface.head_dim_qk**-0.5,
        inputs=tuple((names.index(name), _adapter(name, given[name])) for name in interface.inputs),
        results=tuple(statistics) if "out" in given else (out, *statistics),
        workspaces=_workspaces(interface, given, num_splits, sm_count) if launches else (),
        packed=interface.varlen,
        partial=not interface.normalized,
        v_is_k=interface.v_is_k,
        launches=launches,
    )


def _adapter(name: str, tensor: torch.Tensor) -> Adapter | None:
    if name in checks.OPERANDS:
        return None if tensors.tma_view(tensor) is tensor else tensors.addressable
    return None if tensor.stride(-1) == 1 else torch.Tensor.contiguous


def _workspaces(
    interface: Interface, given: checks.Tensors, num_splits: int | None, sm_count: int
) -> tuple[Allocation, ...]:
    order: list[Allocation] = [((checks.sequence_count(given) + 1, 2), torch.int32)] * interface.varlen
    if not interface.decode:
        return tuple(order)
    q = given["q"]
    seq_q, heads, _ = q.shape[-3:]
    parts = (num_splits or _splits(interface, given, sm_count)) * (1 if interface.varlen else q.shape[0])
    return (*order, ((parts, seq_q, heads, interface.split_width), torch.float32))


def _splits(interface: Interface, given: checks.Tensors, sm_count: int) -> int:
    """Packed sequences are taken to be of their mean length, and caches to be full."""
    q, k, batch = given["q"], given["k"], checks.sequence_count(given)
    seq_q, seq_k = (-(-tensor.shape[0] // batch) if tensor.dim() == 3 else tensor.shape[1] for tensor in (q, k))
    pages = given["page_table"].shape[1] if interface.cache == "paged" else 1
    return automatic_splits(interface, batch, seq_q, seq_k * pages, q.shape[-2], k.shape[-2], sm_count)
