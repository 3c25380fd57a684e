"""A backward module on the CPU, by the kernels' formulas and with their roundings."""

import math

import torch

from tests.support.fakes import TorchAttention, TorchBackward


class RoundingBackward(TorchBackward):
    """Works in fp32, and rounds P and dS to the dtype. Tests override a step to break it."""

    def __init__(self, **changes):
        super().__init__(**changes)
        changes.pop("deterministic", None)
        self.forward = TorchAttention(**changes)

    def kernels(self):
        return self.kernel(), self.forward.kernel()

    def launch(self, layouts, *arguments):
        count = len(self.interface.arguments)
        self.scalars = dict(zip(self.interface.scalars, arguments[count:], strict=True))
        given = self.receive(layouts, arguments[:count])
        sums = {name: torch.zeros(given[name].shape) for name in self.interface.outputs}
        for batch, rows, key_batch, keys in self.places():
            q, out, d_out = (given[name][batch, rows].float().transpose(1, 2) for name in ("q", "out", "d_out"))
            k, v = (self.spread_heads(given[n][key_batch, keys], q.shape[1]).float().transpose(1, 2) for n in "kv")
            d_lse = 0 if given["d_lse"].is_meta else given["d_lse"][batch, :, rows, None]
            delta = self.delta((d_out * out).sum(3, keepdim=True), d_lse)
            d_q, d_k, d_v = self.differentiate(q, k, v, d_out, given["lse"][batch, :, rows, None], delta, sums)
            sums["d_q"][batch, rows] += d_q.transpose(1, 2)
            for name, by_head in [("d_k", d_k), ("d_v", d_v)]:
                groups = by_head.transpose(1, 2).unflatten(2, (given["k"].shape[2], -1))
                sums[name][key_batch, keys] += self.sum_group(groups)
        self.store(given, sums)

    def places(self):
        """Each sequence's batch and rows, in Q and then in K. A dense batch goes as one."""
        given, every, packed_keys = self.given, slice(None), "cu_seqlens_k" in self.given
        if not self.interface.varlen and self.interface.cache == "dense":
            return [(every,) * 4]
        places = []
        for index in range(len(given["cu_seqlens_q"]) - 1 if self.interface.varlen else len(given["q"])):
            own = slice(index, index + 1)
            rows = (every, self.span("cu_seqlens_q", index, given["q"])) if self.interface.varlen else (own, every)
            keys = (
                (every, self.span("cu_seqlens_k", index, given["k"]))
                if packed_keys
                else (own, slice(self.length(index)))
            )
            places.append((*rows, *keys))
        return places

    def differentiate(self, q, k, v, d_out, lse, delta, sums):
        scale, hidden = self.scalars["scale"], self.hidden(q.shape[2], k.shape[2])
        k, v = self.loaded(k, hidden), self.loaded(v, hidden)
        logits, slope, by_parameter = self.logits(q @ k.mT * scale)
        weights = self.weights(logits.masked_fill(hidden, -math.inf), lse)
        d_logits = weights * (d_out @ v.mT * self.kept(weights) - delta)
        for name, derivative in by_parameter.items():
            sums[f"d_{name}"] += (d_logits * derivative).sum((0, 2, 3))
        if "d_sinks" in sums:
            sums["d_sinks"] -= (self.weights(self.sinks().view(-1, 1, 1), lse) * delta).sum((0, 2, 3))
        d_scores = self.rounded(d_logits * slope)
        d_v = self.rounded(weights * self.kept(weights)).mT @ d_out
        return self.scaled(d_scores @ k), self.scaled(d_scores.mT @ q), d_v

    def logits(self, scores):
        """And their derivatives: by the scores, and by each parameter."""
        logits = self.cap(scores) if self.interface.softcap else scores
        slope = 1 - (logits / self.interface.softcap) ** 2 if self.interface.softcap else 1
        if not self.interface.score:
            return logits, slope, {}
        heads, seq_q, seq_k = scores.shape[1:]
        shift = seq_k - seq_q if self.interface.mask.align == "bottom_right" else 0
        distance = (torch.arange(seq_q)[:, None] + shift - torch.arange(seq_k)).abs()
        return logits + self.bias(heads, seq_q, seq_k), slope, {"parameter_slope": -distance}

    def weights(self, logits, lse):
        return (logits - lse.nan_to_num(math.nan, neginf=0)).exp()

    def delta(self, products, d_lse):
        return products - d_lse

    def rounded(self, tensor):
        return tensor.to(self.given["q"].dtype).float()

    def scaled(self, tensor):
        return tensor * self.scalars["scale"]

    def sum_group(self, groups):
        return groups.sum(3)

    def store(self, given, sums):
        for name, tensor in sums.items():
            given[name].copy_(tensor)
