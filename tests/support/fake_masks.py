"""The stand-ins of fakes.py, for kernels that may take a condition, an attn_mask, indices, constants or dropout."""

import math
import operator

import torch

from fmhagen.codegen.spec import conditions
from fmhagen.runtime.call import dropout
from fmhagen.runtime.interface import member_of
from tests.support.fakes import TorchAttention, TorchBackward

_OPERATIONS = {
    **dict(zip(conditions.COMPARISONS, (torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne), strict=True)),
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "neg": operator.neg, "abs": abs},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": torch.minimum, "max": torch.maximum},
    "//": lambda number, divisor: number // divisor.clamp(min=1),
    "%": lambda number, divisor: number % divisor.clamp(min=1),
}


class Masks:
    index = None  # of the sequence whose keys were last taken, or None for a whole dense batch

    def keys(self, cache, index):
        self.index = index
        return super().keys(cache, index)

    def own(self, tensor, bounds=None):
        """The current sequence's part, with its batch dimension."""
        if bounds in self.given:
            return tensor[:, self.span(bounds, self.index, tensor)]
        return tensor if self.index is None or len(tensor) == 1 else tensor[self.index, None]

    def hidden(self, seq_q, seq_k):
        hidden = super().hidden(seq_q, seq_k)
        if self.interface.where and seq_k:
            hidden = hidden | ~self.condition(seq_q, seq_k)
        if "attn_mask" in self.given:
            mask = self.own(self.given["attn_mask"])[..., :seq_k]
            hidden = hidden | (mask <= -2e38 if mask.is_floating_point() else ~mask)
        return hidden | (self.listings(seq_k) == 0) if "indices" in self.given else hidden

    def condition(self, seq_q, seq_k):
        shift = seq_k - seq_q if self.interface.mask.align == "bottom_right" else 0
        q_pos, k_pos = torch.arange(seq_q).int().view(-1, 1) + shift, torch.arange(seq_k).int()
        values = {"q_pos": q_pos, "k_pos": k_pos, "head": torch.arange(self.given["q"].shape[2]).int().view(-1, 1, 1)}
        labels = {member_of(name): each for name, each in self.given.items() if name.startswith("label_")}
        for name, label in labels.items():
            label = self.own(label, "cu_seqlens_k")[:, None]
            values[conditions.Label(name, "q_pos")] = label[..., q_pos.clamp(0, seq_k - 1)]
            values[conditions.Label(name, "k_pos")] = label[..., None, :seq_k]

        def value(term):
            if isinstance(term, conditions.Operation):
                return _OPERATIONS[term.sign](*map(value, term.operands))
            return torch.tensor(term).int() if isinstance(term, int) else values[term]

        return value(conditions.parse(self.interface.where, labels))

    def listings(self, seq_k):
        return (self.own(self.given["indices"], "cu_seqlens_q")[:, None, ..., None] == torch.arange(seq_k)).sum(3)

    def bias(self, heads, seq_q, seq_k):
        if "constant_slope" not in self.given:
            return super().bias(heads, seq_q, seq_k)
        distance = torch.arange(seq_q)[:, None] + seq_k - seq_q - torch.arange(seq_k)
        return -self.own(self.given["constant_slope"])[..., None, None] * distance.abs()

    def kept(self, weights):
        if "dropout" not in self.given:
            return 1
        batch, head, token, key = (torch.arange(n).view(-1, *[1] * (3 - i)) for i, n in enumerate(weights.shape))
        return dropout.factors(self.given["dropout"], batch + (self.index or 0), head, token, key).float()

    def loaded(self, v, hidden):
        return v.masked_fill(hidden.all(-2)[..., None], 0)

    def scores(self, products, hidden, scale):
        scores, seq_k = super().scores(products, hidden, scale), products.shape[3]
        if "attn_mask" in self.given and self.given["attn_mask"].is_floating_point():
            scores = scores + self.own(self.given["attn_mask"])[..., :seq_k]
        if "indices" in self.given:
            scores = scores + self.listings(seq_k).clamp(min=1).log()
        return scores.masked_fill(hidden, -math.inf)


class MaskedAttention(Masks, TorchAttention):
    pass


class MaskedBackward(Masks, TorchBackward):
    def differentiate(self, given):
        if "d_attn_mask" in given:
            given = given | {"attn_mask": given["attn_mask"].expand(given["d_attn_mask"].shape)}
        return super().differentiate(given)
