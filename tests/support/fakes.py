"""Stand-ins that let the runtime and the verifier be tested with no GPU."""

import math
from pathlib import Path

import torch

from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.call.layout import PACKED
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
        *tensors, scale, self.sm_count = arguments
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
            if name in ("q", "k", "v", "out"):
                addresses = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:3]))
                assert tensor.dim() == 4 and not any(address % 16 for address in addresses), "TMA would refuse this"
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

    def span(self, name, index, tensor):
        return slice(*self.given[name][index : index + 2].clamp(0, tensor.shape[1]).tolist())

    def keys(self, cache, index):
        if self.interface.cache == "dense":
            return cache[:, self.span("cu_seqlens_k", index, cache)]
        rows = self.gather(cache, self.given["page_table"][index]) if self.interface.cache == "paged" else cache[index]
        return rows[None, : self.length(index)]

    def length(self, index):
        return max(0, int(self.given["seqlens_k"][index]))

    def gather(self, cache, pages):
        real = (pages >= 0) & (pages < len(cache))
        return cache[pages * real].masked_fill(~real.view(-1, 1, 1, 1), 0).flatten(0, 1)

    def attend(self, results, q, k, v, scale):
        k, v = (self.spread_heads(tensor, q.shape[2]).float().transpose(1, 2) for tensor in (k, v))
        hidden = self.hidden(q.shape[1], k.shape[2])
        scores, v = self.scores(q.float().transpose(1, 2) @ k.mT, hidden, scale), self.loaded(v, hidden)
        sinks = self.sinks().view(-1, 1).expand(scores.shape[:3])
        row_max = self.maximum(torch.cat([scores, torch.full_like(sinks, -math.inf).unsqueeze(3)], dim=3))
        weights = (scores - row_max.nan_to_num(neginf=0).unsqueeze(3)).exp()
        top = torch.maximum(row_max, sinks)
        shrink, sink_weight = ((logit - top.nan_to_num(neginf=0)).exp() for logit in (row_max, sinks))
        out = weights.to(q.dtype).float() @ v * shrink.unsqueeze(3)
        self.store(results, out, top, weights.sum(3) * shrink + sink_weight)

    def loaded(self, v, hidden):
        return v.masked_fill(hidden.all(0)[:, None], 0)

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
