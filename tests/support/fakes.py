"""Stand-ins that let the runtime and the verifier be tested with no GPU."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.call.layout import PACKED
from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.interface import Interface, Mask

TOY = Path(__file__).parent / "dsl_scripts" / "toy.py"
CAUSAL = Mask(right=0)
PARTIAL = ("q", "k", "v", "out", "row_max", "row_sum")
V_IS_K = ("q", "k", "out", "lse")
NO_LSE = ("q", "k", "v", "out")
ALIBI = "score + head / 8 - slope * abs(q_pos - k_pos)"
VARLEN = ("cu_seqlens_q", "cu_seqlens_k")
PADDED = ("seqlens_k",)
PAGED = ("seqlens_k", "page_table")


def taking(*inputs, results=("lse",), decode=False):
    """The changes that give an interface these further inputs."""
    workspaces = (*["order"] * ("cu_seqlens_q" in inputs), *["splits"] * decode)
    changes = {"tensors": ("q", "k", "v", *inputs, "out", *results, *workspaces)}
    return changes | {"page": 16} if "page_table" in inputs else changes


def interface(**changes):
    fields = {
        "arch": "sm_90a",
        "dtype": "bf16",
        "head_dim_qk": 16,
        "head_dim_v": 16,
        "tile_q": 32,
        "tile_kv": 32,
        "mask": Mask(),
        "tensors": ("q", "k", "v", "out", "lse"),
    }
    if "arguments" in changes:
        del fields["tensors"]
    return Interface(**fields | changes)


class TorchAttention:
    """Does what a compiled kernel does, with its roundings, in fp32 on the CPU. Tests override a step to break it."""

    def __init__(self, **changes):
        self.interface = interface(**changes)
        self.launches = []

    def kernel(self):
        # As an emulated kernel, it gets the smaller cases.
        return Kernel("fake", self.interface, self.launch, {torch.device("cpu"): 132}, emulated=True)

    def launch(self, layouts, *arguments):
        count = len(self.interface.arguments)
        scale, self.sm_count, *self.more_scalars = arguments[count:]
        self.run(self.receive(layouts, arguments[:count]), scale)

    def receive(self, layouts, tensors):
        tensors = [
            torch.empty(fields[:ndim], device="meta")
            if tensor is None
            else tensor.as_strided(fields[:ndim], fields[4 : 4 + ndim])
            for tensor, (ndim, *fields) in zip(tensors, PACKED.iter_unpack(layouts), strict=True)
        ]
        self.given = given = dict(zip(self.interface.tensors, tensors, strict=True))
        self.launches.append(given)
        for name, tensor in given.items():
            assert tensor.numel() and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1)
            if name.removeprefix("d_") in ("q", "k", "v", "out"):
                addresses = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:3]))
                assert tensor.dim() == 4 and not any(address % 16 for address in addresses), "TMA would refuse this"
        return given

    def run(self, given, scale):
        if self.interface.appends:
            self.append(given)
        given = given | {name: self.widened(given[name]) for name in "qkv" if name in given}
        k = given["k"]
        v = given.get("v", k[..., : self.interface.head_dim_v])
        if not self.interface.varlen and self.interface.cache == "dense":
            self.attend(given, given["q"], k, v, scale)
            return
        for index in range(len(given["cu_seqlens_q"]) - 1 if self.interface.varlen else len(given["q"])):
            batch, rows = (
                (0, self.span("cu_seqlens_q", index, given["q"])) if self.interface.varlen else (index, slice(None))
            )
            results = {name: given[name][batch, None, :, rows] for name in self.interface.statistics}
            results["out"] = given["out"][batch, None, rows]
            self.attend(results, given["q"][batch, None, rows], self.keys(k, index), self.keys(v, index), scale)

    def widened(self, tensor):
        """To the type of P."""
        narrow = self.interface.arguments["q"].dtype != self.interface.dtype and self.interface.offset is None
        return tensor.to(torch.float16 if narrow else DTYPES[self.interface.dtype])

    def scale_of(self, operand, heads):
        """For each query head."""
        scales = self.given.get(f"{operand}_scale")
        return 1 if scales is None or scales.is_meta else scales.repeat_interleave(heads // len(scales)).view(-1, 1, 1)

    def append(self, given):
        """It leaves the new lengths and the rotated queries in the place of those given."""
        paged, count = self.interface.cache == "paged", given["k_new"].shape[1]
        page = given["k"].shape[1]
        capacity = page * (given["page_table"].shape[1] if paged else 1)
        first = given["seqlens_k"].long().clamp(-count, capacity)
        new = {name: given[f"{name}_new"] for name in "kv" if name in given}
        if self.interface.rotary:
            moves = self.interface.mask != Mask()
            new["k"] = self.rotate(new["k"], first[:, None] + torch.arange(count))
            given["q"] = self.rotate(given["q"], first[:, None] + moves * torch.arange(given["q"].shape[1]))
        for index, token in itertools.product(range(len(first)), range(count)):
            if 0 <= (row := int(first[index]) + token) < capacity:
                slot = (
                    given["page_table"][index, row // page] if paged else given.get("cache_slots", range(2**31))[index]
                )
                for name, rows in new.items() if 0 <= slot < len(given["k"]) else ():
                    given[name][slot, row % page] = rows[index, token]
        given["seqlens_k"] = first + count

    def rotate(self, tensor, positions):
        tables = self.given["rotary_cos"], self.given["rotary_sin"]
        cos, sin = (table[positions.clamp(0, len(table) - 1), None].float() for table in tables)
        width, interleaved = 2 * cos.shape[-1], self.interface.rotary == "interleaved"
        x, y = tensor[..., :width].float().unflatten(3, (-1, 2) if interleaved else (2, -1)).unbind(3 + interleaved)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], dim=3 + interleaved).flatten(3)
        return torch.cat([turned.to(tensor.dtype), tensor[..., width:]], dim=3)

    def span(self, name, index, tensor):
        return slice(*self.given[name][index : index + 2].clamp(0, tensor.shape[1]).tolist())

    def keys(self, cache, index):
        if self.interface.cache == "dense":
            return cache[:, self.span("cu_seqlens_k", index, cache)]
        if self.interface.cache == "pooled":
            slot, start = (int(self.given[name][index]) for name in ("cache_slots", "cache_starts"))
            return cache[slot, None, max(start, 0) : self.length(index)] if 0 <= slot < len(cache) else cache[:1, :0]
        rows = self.gather(cache, self.given["page_table"][index]) if self.interface.cache == "paged" else cache[index]
        return rows[None, : self.length(index)]

    def length(self, index):
        return max(0, int(self.given["seqlens_k"][index]))

    def gather(self, cache, pages):
        real = (pages >= 0) & (pages < len(cache))
        return cache[pages * real].masked_fill(~real.view(-1, 1, 1, 1), 0).flatten(0, 1)

    def attend(self, results, q, k, v, scale):
        products, v, scale = self.operands(q, k, v, scale)
        hidden = self.hidden(*products.shape[2:])
        scores, v = self.scores(products, hidden, scale), self.loaded(v, hidden)
        sinks = self.sinks().view(-1, 1).expand(scores.shape[:3])
        row_max = self.maximum(torch.cat([scores, torch.full_like(sinks, -math.inf).unsqueeze(3)], dim=3))
        weights = (scores - row_max.nan_to_num(neginf=0).unsqueeze(3)).exp()
        top = torch.maximum(row_max, sinks)
        shrink, sink_weight = ((logit - top.nan_to_num(neginf=0)).exp() for logit in (row_max, sinks))
        out = self.weighted_sum(weights.to(q.dtype).float() * self.kept(weights), v) * shrink.unsqueeze(3)
        self.store(results, out, top, weights.sum(3) * shrink + sink_weight)

    def operands(self, q, k, v, scale):
        """Q K', V, and what turns the first into scores."""
        heads = q.shape[2]
        k, v = (self.spread_heads(tensor, heads).float().transpose(1, 2) for tensor in (k, v))
        scale = scale * self.scale_of("k", heads) * self.scale_of("q", heads)
        return self.products(q.float().transpose(1, 2), k), v, scale

    def products(self, q, k):
        return q @ k.mT

    def weighted_sum(self, weights, v):
        return weights @ v * self.scale_of("v", v.shape[1])

    def loaded(self, v, hidden):
        return v.masked_fill(hidden.all(0)[:, None], 0)

    def kept(self, weights):
        return 1

    def sinks(self):
        return self.given.get("sinks", torch.tensor([-math.inf]))

    def cap(self, scores):
        return self.interface.softcap * torch.tanh(scores / self.interface.softcap)

    def bias(self, heads, seq_q, seq_k):
        """What ALIBI adds."""
        shift = seq_k - seq_q if self.interface.mask.align == "bottom_right" else 0
        distance = torch.arange(seq_q)[:, None] + shift - torch.arange(seq_k)
        return torch.arange(heads).view(-1, 1, 1) / 8 - self.given["parameter_slope"].view(-1, 1, 1) * distance.abs()

    def spread_heads(self, tensor, heads):
        return tensor.repeat_interleave(heads // tensor.shape[2], dim=2)

    def hidden(self, seq_q, seq_k):
        mask = self.interface.mask
        shift = seq_k - seq_q if mask.align == "bottom_right" else 0
        seen = torch.ones(seq_q, seq_k, dtype=torch.bool)
        seen = seen if mask.right is None else seen.tril(shift + mask.right)
        return ~(seen if mask.left is None else seen.triu(shift - mask.left))

    def scores(self, products, hidden, scale):
        scores = self.cap(products * scale) if self.interface.softcap else products * scale
        return (scores + self.bias(*scores.shape[1:]) if self.interface.score else scores).masked_fill(
            hidden, -math.inf
        )

    def maximum(self, scores):
        return scores.amax(3)

    def normalize(self, out, row_sum):
        return self.in_range(out / row_sum.masked_fill(row_sum == 0, 1).unsqueeze(3))

    def in_range(self, out):
        largest = torch.finfo(self.given["out"].dtype).max
        return out.where(out.isinf(), out.clamp(-largest, largest))

    def store(self, given, out, row_max, row_sum):
        given["out"].copy_((self.normalize(out, row_sum) if self.interface.normalized else out).transpose(1, 2))
        statistics = {"lse": row_max + row_sum.log(), "row_max": row_max, "row_sum": row_sum}
        for name in self.interface.statistics:
            given[name].copy_(statistics[name])


def backward_interface(deterministic=False, **changes):
    """That of the backward module of `interface(**changes)`."""
    forward = interface(**changes)
    declared = forward.arguments
    inputs = {name: declared[name] for name in forward.inputs}
    v = declared["k"]._replace(dims=(*declared["k"].dims[:-1], forward.head_dim_v))
    inputs = {"q": declared["q"], "k": declared["k"], "v": v} | inputs
    results = {"out": declared["out"]._replace(dtype=forward.dtype), "lse": declared[forward.statistics[0]]}
    arguments = {
        **inputs,
        **{prefix + name: each._replace(role="input") for prefix in ("", "d_") for name, each in results.items()},
        **{f"d_{n}": each._replace(role="output", group=None) for n, each in inputs.items() if each.dtype != "int32"},
        "sums": ("scratch", "fp32", ("q_tiles", "heads_q", 32), "whole"),
    }
    sizes = {"q_tiles": "ceil_div(tokens_q, 32) + batch" if forward.varlen else "batch * ceil_div(seq_q, 32)"}
    added = {"direction": "backward", "deterministic": deterministic, "sizes": sizes, "arguments": arguments}
    return Interface(**forward.model_dump() | added)


class TorchBackward(TorchAttention):
    """Does what a backward module does, from the `out` and `lse` that it is given. Takes a forward's changes too."""

    def __init__(self, **changes):
        self.interface = (interface if changes.get("direction") == "backward" else backward_interface)(**changes)
        self.launches = []

    def kernel(self):
        return BackwardKernel("fake_backward", self.interface, self.launch, {torch.device("cpu"): 132}, emulated=True)

    def launch(self, layouts, *arguments):
        count = len(self.interface.arguments)
        self.scalars = dict(zip(self.interface.scalars, arguments[count:], strict=True))
        given = self.receive(layouts, arguments[:count])
        with ThreadPoolExecutor(1) as fresh:  # this thread may be inside an op, a transform or a checkpoint
            gradients = fresh.submit(self.differentiate, given).result()
        self.given = given
        for name, gradient in zip(self.interface.outputs, gradients, strict=True):
            given[name].copy_(gradient)

    def differentiate(self, given):
        self.given = {name: given[name].detach() for name in self.interface.inputs}
        names = [name.removeprefix("d_") for name in self.interface.outputs]
        leaves = {name: self.given[name].float().nan_to_num().requires_grad_() for name in names}
        self.given |= leaves
        loss = sum(0 * leaf.sum() for leaf in leaves.values()) + sum(map(self.loss, self.sequences()))
        return torch.autograd.grad(loss, list(leaves.values()))

    def sequences(self):
        """Each one's place among the queries, and its number."""
        q = self.given["q"]
        if not self.interface.varlen:
            return [(index, slice(None), index) for index in range(len(q))]
        return [(0, self.span("cu_seqlens_q", i, q), i) for i in range(len(self.given["cu_seqlens_q"]) - 1)]

    def keys(self, cache, index):
        return super().keys(cache, index) if self.interface.varlen or "seqlens_k" in self.given else cache[index, None]

    def loss(self, sequence):
        """A sum with the sequence's gradients: each logit times dS, and V times dV."""
        (batch, rows, index), given = sequence, self.given
        q, out, d_out = (given[name][batch, None, rows].float().transpose(1, 2) for name in ("q", "out", "d_out"))
        k, v = (self.spread_heads(self.keys(given[name], index), q.shape[1]).transpose(1, 2) for name in "kv")
        lse = given["lse"][batch, None, :, rows, None]
        d_lse = 0 if given["d_lse"].is_meta else given["d_lse"][batch, None, :, rows, None]
        hidden = self.hidden(q.shape[2], k.shape[2])
        scores, sinks = self.scores(q @ k.mT, hidden, self.scalars["scale"]), self.sinks().view(-1, 1, 1)
        weights, sink_weight = ((each - lse).exp().detach().where(lse > -math.inf, 0) for each in (scores, sinks))
        delta, d_weights = (d_out * out).sum(3, keepdim=True) - d_lse, d_out @ v.mT * self.kept(weights)
        d_scores = weights * (d_weights.detach() - delta)
        terms = (scores.masked_fill(hidden, 0) * d_scores, weights * d_weights, sinks * -(sink_weight * delta))
        return sum(term.sum() for term in terms)
