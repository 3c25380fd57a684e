"""Stand-ins that let the runtime and the verifier be tested with no GPU."""

import math
from pathlib import Path

import torch

from fmhagen.runtime.kernel import Kernel
from fmhagen.runtime.module import Interface, Mask

TOY = Path(__file__).parent / "dsl_scripts" / "toy.py"
CAUSAL = Mask(right=0)
PARTIAL = ("q", "k", "v", "out", "row_max", "row_sum")
V_IS_K = ("q", "k", "out", "lse")
NO_LSE = ("q", "k", "v", "out")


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
    return Interface(**fields | changes)


class TorchAttention:
    """Does what a compiled kernel does, with its roundings, in fp32 on the CPU. Tests override a step to break it."""

    def __init__(self, **changes):
        self.interface = interface(**changes)
        self.launches = []

    def kernel(self):
        # As an emulated kernel, it gets the smaller cases.
        return Kernel("fake", self.interface, self.launch, {torch.device("cpu"): 132}, emulated=True)

    def launch(self, *arguments):
        *tensors, scale, self.sm_count = arguments
        given = dict(zip(self.interface.tensors, tensors, strict=True))
        self.launches.append(given)
        for name in given.keys() & {"q", "k", "v", "out"}:
            *strides, last = (stride * given[name].itemsize for stride in given[name].stride())
            assert given[name].numel() and last == given[name].itemsize
            assert not any(address % 16 for address in (given[name].data_ptr(), *strides)), "TMA would refuse this"
        q, k = given["q"], given["k"]
        v = given.get("v", k[..., : self.interface.head_dim_v])
        k, v = (self.spread_heads(tensor, q.shape[2]).float().transpose(1, 2) for tensor in (k, v))
        scores = self.scores(q.float().transpose(1, 2) @ k.mT, self.hidden(q.shape[1], k.shape[2]), scale)
        row_max = self.maximum(scores)
        weights = (scores - row_max.nan_to_num(neginf=0).unsqueeze(3)).exp()
        self.store(given, weights.to(q.dtype).float() @ v, row_max, weights.sum(3))

    def spread_heads(self, tensor, heads):
        return tensor.repeat_interleave(heads // tensor.shape[2], dim=2)

    def hidden(self, seq_q, seq_k):
        mask = self.interface.mask
        shift = seq_k - seq_q if mask.align == "bottom_right" else 0
        seen = torch.ones(seq_q, seq_k, dtype=torch.bool)
        seen = seen if mask.right is None else seen.tril(shift + mask.right)
        return ~(seen if mask.left is None else seen.triu(shift - mask.left))

    def scores(self, products, hidden, scale):
        return (products * scale).masked_fill(hidden, -math.inf)

    def maximum(self, scores):
        return scores.amax(3)

    def normalize(self, out, row_sum):
        return out / row_sum.masked_fill(row_sum == 0, 1).unsqueeze(3)

    def store(self, given, out, row_max, row_sum):
        given["out"].copy_((self.normalize(out, row_sum) if self.interface.normalized else out).transpose(1, 2))
        statistics = {"lse": row_max + row_sum.log(), "row_max": row_max, "row_sum": row_sum}
        for name in self.interface.statistics:
            given[name].copy_(statistics[name])
