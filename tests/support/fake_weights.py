"""Stand-ins for kernels with an offset in place of a running maximum, with the real ones' roundings."""

import math

import torch

from tests.support.fake_masks import Masks
from tests.support.fakes import TorchAttention
from tests.verify.rounding_backward import RoundingBackward


class Weights(Masks):
    def weigh(self, logits):
        functions = {"exp": torch.exp, "sigmoid": torch.sigmoid, "relu": torch.relu}
        return functions[self.interface.function](logits - self.interface.offset)

    def biased(self, logits):
        mask = self.given.get("attn_mask")
        return logits if mask is None or mask.dtype == torch.bool else logits + self.own(mask)[..., : logits.shape[3]]


class OffsetAttention(Weights, TorchAttention):
    def attend(self, results, q, k, v, scale):
        products, v, scale = self.operands(q, k, v, scale)
        hidden = self.hidden(*products.shape[2:])
        counts = self.listings(k.shape[1]) if "indices" in self.given else 1
        logits = self.biased(TorchAttention.scores(self, products, hidden, scale))
        weights = self.weigh(logits.masked_fill(hidden, -math.inf))
        out = self.weighted_sum(weights.to(q.dtype).float() * counts, self.loaded(v, hidden))
        if self.interface.pointwise:
            results["out"].copy_(out.transpose(1, 2))
            return
        row_sum = (weights * counts).sum(3)
        row_max, sinks = self.fixed_maximum(row_sum), self.sinks().view(-1, 1).expand_as(row_sum)
        top = torch.maximum(row_max, sinks)
        shrink, sink_weight = ((logit - top.nan_to_num(neginf=0)).exp() for logit in (row_max, sinks))
        self.store(results, out * shrink.unsqueeze(3), top, row_sum * shrink + sink_weight)

    def fixed_maximum(self, row_sum):
        return torch.where(row_sum == 0, -math.inf, self.interface.offset)


class PointwiseBackward(Weights, RoundingBackward):
    def launch(self, layouts, *arguments):
        count = len(self.interface.arguments)
        self.scalars = dict(zip(self.interface.scalars, arguments[count:], strict=True))
        given = self.receive(layouts, arguments[:count])
        sums = {name: torch.zeros(given[name].shape) for name in self.interface.outputs}
        whole = not self.interface.varlen and self.interface.cache == "dense"
        for index, (batch, rows, key_batch, keys) in enumerate(self.places()):
            self.index = None if whole else index
            q, d_out = (given[name][batch, rows].float().transpose(1, 2) for name in ("q", "d_out"))
            k, v = (self.spread_heads(given[n][key_batch, keys], q.shape[1]).float().transpose(1, 2) for n in "kv")
            d_q, d_k, d_v = self.differentiate(q, k, v, d_out, sums)
            sums["d_q"][batch, rows] += d_q.transpose(1, 2)
            for name, by_head in [("d_k", d_k), ("d_v", d_v)]:
                sums[name][key_batch, keys] += by_head.transpose(1, 2).unflatten(2, (given["k"].shape[2], -1)).sum(3)
        self.store(given, sums)

    def differentiate(self, q, k, v, d_out, sums):
        hidden = self.hidden(q.shape[2], k.shape[2])
        k, v = self.loaded(k, hidden), self.loaded(v, hidden)
        logits, slope, by_parameter = self.logits(q @ k.mT * self.scalars["scale"])
        weights = self.weigh(self.biased(logits).masked_fill(hidden, -math.inf))
        d_logits = self.slopes(weights) * (d_out @ v.mT)
        for name, derivative in by_parameter.items():
            sums[f"d_{name}"] += (d_logits * derivative).sum((0, 2, 3))
        if "d_attn_mask" in sums:
            self.own(sums["d_attn_mask"])[..., : k.shape[2]] = d_logits
        d_scores = self.rounded(d_logits * slope)
        return self.scaled(d_scores @ k), self.scaled(d_scores.mT @ q), self.rounded(weights).mT @ d_out

    def slopes(self, weights):
        return self.rounded(weights - weights * weights if self.interface.function == "sigmoid" else weights > 0)
