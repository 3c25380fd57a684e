"""An attention problem in one plain form, and how it is laid out for a kernel with ragged batches or a cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch.nn.functional import pad

from fmhagen.runtime.call import dropout
from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.interface import Argument, Interface, member_of
from fmhagen.verify.quantised import SCALE_DIMS, fp8_type, narrowed, random_scales
from fmhagen.verify.random_masks import RandomMasks
from fmhagen.verify.visibility import labels_of

Arguments = dict[str, torch.Tensor]
"""A kernel's tensors by the interface's names. Operands have four dimensions here even where they are packed."""

# These `lay_out` makes.
LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "page_table", "cache_slots", "cache_starts")
APPENDED = ("k_new", "v_new", "rotary_cos", "rotary_sin")
DROPOUT_P = 0.25
STRAY_LABEL = 77_777  # past a sequence's length

# As `Inputs` has them, whatever the kernel's layout. Each of a mask's first three may also be 1.
_DIMS = {"attn_mask": ("batch", "heads_q", "seq_q", "seq_k"), "indices": ("batch", "seq_q", "chosen")} | SCALE_DIMS
_LABEL_DIMS = ("batch", "seq_k")


@dataclass(frozen=True)
class Inputs:
    """q, k and v are (batch, seq, heads, dim). With `rows` or `keys`, each sequence uses only that many.

    A label is (batch, seq_k), `indices` is (batch, seq_q, chosen), and `attn_mask` has four dimensions.
    An FP8 operand is in 16 bits here, and does not include its scale.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    others: Mapping[str, torch.Tensor] = field(default_factory=dict)  # every input that `lay_out` does not make
    rows: Sequence[int] | None = None
    keys: Sequence[int] | None = None
    first_head: int = 0  # of a problem that was cut from a larger one
    first_sequence: int = 0
    dims: Mapping[str, Sequence[int | str]] = field(default_factory=dict)  # of the others
    part: Sequence[slice] | None = None  # the only rows that are judged, in a long problem. They do not overlap
    exact: bool = False  # whether every sum in Q K' fits 13 bits, so that the FP8 tensor cores lose nothing

    @classmethod
    def random(
        cls,
        interface: Interface,
        generator: torch.Generator,
        rows: Sequence[int],
        keys: Sequence[int],
        heads: tuple[int, int],
    ) -> Self:
        """Where the kernel cannot take sequences of different lengths, all get the longest."""
        device, batch = generator.device, len(rows)

        def normal(lengths: Sequence[int], heads: int, dim: int) -> torch.Tensor:
            shape = (batch, max(lengths, default=1), heads, dim)
            return torch.randn(shape, generator=generator, dtype=DTYPES[interface.dtype], device=device)

        def other(name: str, argument: Argument) -> torch.Tensor:
            if name == dropout.KEY:
                return with_probability(torch.randint(2**32, (2,), generator=generator, device=device), DROPOUT_P)
            # Sinks that weigh about as much as the keys, and the rest in the range of ALiBi's slopes.
            sizes = dict(zip(("seq_q", "heads_q", "seq_k", "heads_kv"), q.shape[1:3] + k.shape[1:3], strict=True))
            uniform = torch.rand(argument.shape({"batch": batch, **sizes}), generator=generator, device=device)
            return (8 * uniform - 1 if name == "sinks" else torch.exp2(-8 * uniform)).to(DTYPES[argument.dtype])

        q, k = normal(rows, heads[0], interface.head_dim_qk), normal(keys, heads[1], interface.head_dim_qk)
        v = k[..., : interface.head_dim_v] if interface.v_is_k else normal(keys, heads[1], interface.head_dim_v)
        own_rows = interface.varlen and len(set(rows)) > 1
        own_keys = (interface.varlen or interface.cache != "dense") and len(set(keys)) > 1
        counts = (rows if own_rows else [q.shape[1]] * batch), (keys if own_keys else [k.shape[1]] * batch)
        masks = RandomMasks(interface, generator, *counts, heads[0]).tensors()
        made = (*"qkv", *LENGTHS, *APPENDED, *SCALE_DIMS, *masks)
        declared = {name: interface.arguments[name] for name in interface.inputs if name not in made}
        others = {name: other(name, argument) for name, argument in declared.items()} | masks
        others |= random_scales(interface, heads, device, f"{q.shape[:3]} {k.shape[:3]}")
        dims = {name: declared[name].dims if name in declared else _DIMS.get(name, _LABEL_DIMS) for name in others}
        return cls(q, k, v, others, rows if own_rows else None, keys if own_keys else None, dims=dims)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((self.q, self.k, self.v))

    def __str__(self) -> str:
        def show(lengths: Sequence[int] | None, longest: int) -> str:
            return str(longest) if lengths is None else str(list(lengths)) if len(lengths) <= 6 else f"0..{longest}"

        (batch, seq_q, heads_q, _), (_, seq_k, heads_kv, _) = self.q.shape, self.k.shape
        shapes = "".join(f", {name} {tuple(self.others[name].shape)}" for name in _DIMS if name in self.others)
        return f"batch {batch}, {show(self.rows, seq_q)} x {show(self.keys, seq_k)}, heads {heads_q}/{heads_kv}{shapes}"

    @property
    def row_counts(self) -> Sequence[int]:
        return [self.q.shape[1]] * len(self.q) if self.rows is None else self.rows

    @property
    def key_counts(self) -> Sequence[int]:
        return [self.k.shape[1]] * len(self.k) if self.keys is None else self.keys

    @property
    def judged(self) -> torch.Tensor:
        """For each row, whether it is in `part`."""
        judged = torch.zeros(self.q.shape[1], dtype=torch.bool, device=self.q.device)
        for rows in self.part or [slice(None)]:
            judged[rows] = True
        return judged

    def having(self, **others: torch.Tensor) -> "Inputs":
        return replace(self, others={**self.others, **others})

    def without(self, *names: str) -> "Inputs":
        return replace(self, others={name: tensor for name, tensor in self.others.items() if name not in names})

    def sequence(self, index: int) -> "Inputs":
        lengths = (self.row_counts[index], self.key_counts[index], self.key_counts[index])
        q, k, v = (tensor[index, None, :length] for tensor, length in zip(self, lengths, strict=True))
        others = self._others_at(batch=(index, 1), seq_q=(0, lengths[0]), seq_k=(0, lengths[1]))
        first = self.first_sequence + index % len(self.q)
        return replace(self, q=q, k=k, v=v, others=others, rows=None, keys=None, first_sequence=first)

    def head(self, index: int) -> "Inputs":
        shared = index // (self.q.shape[2] // self.k.shape[2])
        q, k, v = (tensor[:, :, head, None] for tensor, head in zip(self, (index, shared, shared), strict=True))
        others = self._others_at(heads_q=(index, 1), heads_kv=(shared, 1))
        return replace(self, q=q, k=k, v=v, others=others, first_head=self.first_head + index)

    def _others_at(self, **spans: tuple[int, int]) -> dict[str, torch.Tensor]:
        """Each span is a start and a length in the dimension of that name."""
        others = dict(self.others)
        for name in others:
            for axis, dim in enumerate(SCALE_DIMS.get(name) or self.dims.get(name, ())):
                shared = name in ("attn_mask", *SCALE_DIMS) and dim != "seq_k" and others[name].shape[axis] == 1
                if isinstance(dim, str) and dim in spans and not shared:
                    others[name] = others[name].narrow(axis, *spans[dim])
        return others


def lay_out(inputs: Inputs, interface: Interface, spare: int = 5, page_size: int | None = None) -> Arguments:
    """A cache gets `spare` more rows than it needs. All that is unused is NaN, and pages are shuffled.

    A mask shows the unused rows, so that only the length hides them.
    """
    arguments = _placed(inputs, interface, spare, page_size)
    return arguments | {n: narrowed(arguments[n], fp8_type(interface, n)) for n in ("q", "k", "v") if n in arguments}


def _placed(inputs: Inputs, interface: Interface, spare: int, page_size: int | None) -> Arguments:
    device = inputs.q.device
    arguments = {"q": inputs.q, **inputs.others}
    operands = {"k": inputs.k} if interface.v_is_k else {"k": inputs.k, "v": inputs.v}
    labels = {name: inputs.others[name] for name in labels_of(interface)}
    if interface.varlen:
        arguments |= {name: packed(arguments[name], inputs.rows) for name in ("q", "indices") if name in arguments}
        arguments["cu_seqlens_q"] = integers([0, *accumulate(inputs.row_counts)], device)
    if interface.arguments["k"].packed:
        arguments["cu_seqlens_k"] = integers([0, *accumulate(inputs.key_counts)], device)
        return arguments | {name: packed(tensor, inputs.keys) for name, tensor in (operands | labels).items()}
    if interface.cache == "dense":
        return arguments | operands

    arguments["seqlens_k"] = integers(inputs.key_counts, device)
    page_size = page_size or interface.page or 1
    pages = math.ceil((inputs.k.shape[1] + spare) / page_size)
    caches = {name: _cache(tensor, inputs.key_counts, pages * page_size) for name, tensor in operands.items()}
    arguments |= {name: _cache(t, inputs.key_counts, pages * page_size, STRAY_LABEL) for name, t in labels.items()}
    if (mask := arguments.get("attn_mask")) is not None:
        arguments["attn_mask"] = pad(mask, (0, pages * page_size - mask.shape[3]), value=mask.dtype == torch.bool)
    if interface.appends:
        arguments |= _appended(inputs, interface)
    if interface.cache == "padded":
        return arguments | caches
    if interface.cache == "pooled":
        return arguments | _pooled(caches, arguments["seqlens_k"], spare)
    batch = len(inputs.k)
    order = torch.randperm(batch * pages, generator=torch.Generator().manual_seed(0)).to(device)
    arguments["page_table"] = order.argsort().view(batch, pages).int()
    return arguments | {name: t.view(batch * pages, page_size, *t.shape[2:])[order] for name, t in caches.items()}


def with_probability(state: torch.Tensor, p: float) -> torch.Tensor:
    """The tensor of a call's dropout, with the same seeds."""
    return state % 2**32 + (dropout.level_of(p) << 32)


def keywords(arguments: Arguments, interface: Interface) -> dict[str, Any]:
    """The arguments as a user passes them."""
    passed: dict[str, Any] = {}
    for name, tensor in arguments.items():
        argument = interface.arguments[name]
        value = tensor[0] if argument.packed else tensor
        if argument.group:
            passed.setdefault(argument.group, {})[member_of(name)] = value
        else:
            passed[name] = value
    return passed


def packed(tensor: torch.Tensor, lengths: Sequence[int] | None) -> torch.Tensor:
    """The used rows of (batch, seq, ...), end to end, as a batch of one."""
    return (tensor.flatten(0, 1) if lengths is None else tensor[_used(lengths, tensor)]).unsqueeze(0)


def unpacked(tensor: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    """The reverse of `packed`, with zeros in the unused rows."""
    rows = tensor.new_zeros((len(lengths), max(lengths, default=1), *tensor.shape[2:]))
    rows[_used(lengths, rows)] = tensor[0]
    return rows


def integers(values: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _appended(inputs: Inputs, interface: Interface) -> Arguments:
    """Each sequence's last key is appended where it already is, and rotated by no angle."""
    last, (q, k, v) = integers(inputs.key_counts, inputs.q.device) - 1, inputs
    place = torch.arange(len(last), device=q.device), last + 1
    new = {name: pad(t, (0, 0, 0, 0, 1, 0))[place].unsqueeze(1) for name, t in (("k_new", k), ("v_new", v))}
    angles = {"rotary_cos": q.new_ones(1, 8), "rotary_sin": q.new_zeros(1, 8)}
    return {name: t for name, t in (new | angles).items() if name in interface.arguments} | {"seqlens_k": last}


def _pooled(caches: Arguments, lengths: torch.Tensor, spare: int) -> Arguments:
    """The sequences lie in reverse, after a slot of NaN. The spare rows come before the keys of every other one."""
    numbers = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)
    starts, pools = numbers % 2 * spare, {}
    for name, cache in caches.items():
        cache[1::2] = cache[1::2].roll(spare, 1)
        pools[name] = pad(cache.flip(0), (0, 0, 0, 0, 0, 0, 1, 0), value=math.nan)
    return pools | {"cache_slots": len(lengths) - numbers, "cache_starts": starts, "seqlens_k": starts + lengths}


def _cache(tensor: torch.Tensor, lengths: Sequence[int], capacity: int, unused: float = math.nan) -> torch.Tensor:
    cache = tensor.new_empty((len(tensor), capacity, *tensor.shape[2:]))
    cache[:, : tensor.shape[1]] = tensor
    used = _used(lengths, cache)
    return cache.masked_fill_(~used.view(*used.shape, *[1] * (cache.dim() - 2)), unused)


def _used(lengths: Sequence[int], tensor: torch.Tensor) -> torch.Tensor:
    return torch.arange(tensor.shape[1], device=tensor.device) < integers(lengths, tensor.device)[:, None]
