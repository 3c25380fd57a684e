"""All that can be worked out about a call from the types, shapes and strides of its tensors."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from fmhagen.runtime.call import checks, tensors
from fmhagen.runtime.call.layout import Layout, pack
from fmhagen.runtime.call.splits import automatic_splits
from fmhagen.runtime.module import Interface


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides)


@functools.lru_cache(maxsize=256)  # a growing cache makes a new recipe at each step, with the same results
def _new(dtype: torch.dtype, *shape: int) -> Allocation:
    return Allocation(*Layout.contiguous(*shape), dtype)


@dataclass(frozen=True, slots=True)
class Recipe:
    """Of a tensor that is passed, a call uses only the address: the kernel sees it with the layout given here."""

    device: torch.device
    sm_count: int
    scale: float  # the default
    inputs: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]  # picks the kernel's from those passed
    copies: tuple[tuple[int, Layout], ...]  # the inputs that the kernel cannot read in place, by their position
    allocations: tuple[Allocation, ...]  # out unless it was passed, the statistics, and the workspaces
    unused: tuple[None, ...]  # in place of a last workspace that the kernel will not touch
    layouts: bytes | None  # None where there is nothing to launch, as TMA cannot describe an empty tensor
    returned: int  # how many tensors: out, out and lse, or those of a Partial

    def heads_first(self) -> Self:
        """The same call, with the `out` that it allocates transposed to (batch, heads, seq, dim)."""
        out, *others = self.allocations
        return replace(self, allocations=(Allocation(*out.layout.heads_first(), out.dtype), *others))


def recipe_for(
    interface: Interface,
    names: Sequence[str],
    given: checks.Tensors,
    return_lse: bool,
    num_splits: int | None,
    sm_count: int,
) -> Recipe:
    """`given` has passed the checks, and `names` is the order in which later calls will pass such tensors."""
    q, inputs = given["q"], interface.inputs
    *leading, seq_q, heads, _ = q.shape
    out = _new(q.dtype if interface.normalized else torch.float32, *q.shape[:-1], interface.head_dim_v)
    statistics = [_new(torch.float32, *leading, heads, seq_q)] * len(interface.statistics)
    launches = checks.sequence_count(given) > 0 and all(given[name].numel() for name in inputs)
    splits = (num_splits or _splits(interface, given, sm_count)) if interface.decode and launches else None
    workspaces = _workspaces(interface, given, splits) if launches else []

    in_place = [_in_place(name, given[name]) for name in inputs]
    copies = {index: _whole(name, given[name]) for index, name in enumerate(inputs) if not in_place[index]}
    results = [each.layout.batched() if interface.varlen else each.layout for each in (out, *statistics)]
    if "out" in given and launches:
        results[0] = tensors.writable_layout(given["out"])
    layouts = [layout or Layout.contiguous(*copies[index].shape) for index, layout in enumerate(in_place)]
    return Recipe(
        device=q.device,
        sm_count=sm_count,
        scale=interface.head_dim_qk**-0.5,
        inputs=operator.itemgetter(*map(names.index, inputs)),
        copies=tuple(copies.items()),
        allocations=(*[out] * ("out" not in given), *statistics, *(workspaces[:-1] if splits == 1 else workspaces)),
        unused=(None,) * (splits == 1),
        layouts=pack([*layouts, *results, *(each.layout for each in workspaces)]) if launches else None,
        returned=1 + bool(return_lse) if interface.normalized else 3,
    )


def _whole(name: str, tensor: torch.Tensor) -> Layout:
    return tensors.operand_layout(tensor) if name in checks.OPERANDS else Layout.of(tensor)


def _in_place(name: str, tensor: torch.Tensor) -> Layout | None:
    if name in checks.OPERANDS:
        return tensors.tma_layout(tensor)
    return Layout.of(tensor) if tensor.stride(-1) == 1 else None


def _workspaces(interface: Interface, given: checks.Tensors, splits: int | None) -> list[Allocation]:
    order = [_new(torch.int32, checks.sequence_count(given) + 1, 2)] if interface.varlen else []
    if splits is None:
        return order
    q = given["q"]
    parts = splits * (1 if interface.varlen else q.shape[0])
    return [*order, _new(torch.float32, parts, *q.shape[-3:-1], interface.split_width)]


def _splits(interface: Interface, given: checks.Tensors, sm_count: int) -> int:
    """Packed sequences are taken to be of their mean length, and caches to be full."""
    q, k, batch = given["q"], given["k"], checks.sequence_count(given)
    seq_q, seq_k = (-(-tensor.shape[0] // batch) if tensor.dim() == 3 else tensor.shape[1] for tensor in (q, k))
    pages = given["page_table"].shape[1] if interface.cache == "paged" else 1
    return automatic_splits(interface, batch, seq_q, seq_k * pages, q.shape[-2], k.shape[-2], sm_count)
