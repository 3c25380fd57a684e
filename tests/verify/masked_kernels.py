"""Stand-ins for kernels with masks, with the real ones' roundings. Tests override a step to break them."""

import math

import torch
import yaml
from torch.nn.functional import pad

from fmhagen.codegen.model.arguments import backward_arguments, forward_arguments
from fmhagen.codegen.model.attention import read_attention, read_differentiated
from fmhagen.codegen.spec.schema import Spec
from tests.support.fake_masks import Masks
from tests.support.fakes import TorchAttention, interface
from tests.verify.rounding_backward import RoundingBackward

DOCUMENTS = "mask: {right: 0, where: 'doc[q_pos] == doc[k_pos]', labels: [doc]}\nbatch: varlen"
BIAS = "mask: {tensor: fp32}\ndtype: fp16\ncache: padded\nsoftmax: {sink: true}\nbackward: {bias: true}"
CHOSEN = "mask: {indices: true, right: 0}\noperands: {v: k}\nsoftmax: {sink: true}"
DROPS = "softmax: {dropout: true}\nbatch: varlen"
PAGED = "mask: {tensor: bool, where: 'k_pos < a[q_pos] or head % 2 == 1', labels: [a]}\ncache: paged\ndecode: true"

# The cases that each right kernel runs: all that are about masks, and those others that treat masks apart.
RIGHT = {
    (DOCUMENTS, "forward"): {"label_edges", "extreme_labels", "long_condition", "wrong_offsets", "nan_key", "empty"},
    (DOCUMENTS, "backward"): {"label_edges", "extreme_labels", "long_condition", "changed_masks", "skipped_tiles"},
    (BIAS, "forward"): {"dense_bias", "dead_rows", "mask_broadcasts", "largest_values", "most_positions", "scale"},
    (BIAS, "backward"): {"dense_bias", "dead_rows", "mask_broadcasts", "full_blocks", "mask_offsets", "empty"},
    (PAGED, "forward"): {"full_blocks", "skipped_tiles", "changed_masks", "mask_views", "mask_offsets", "scratch_size"},
    (f"{CHOSEN}\nbatch: varlen", "forward"): {"wrong_indices", "repeated_indices", "mask_fenced", "wrong_offsets"},
    ("mask: {indices: true}\nsoftmax: {normalize: false}", "forward"): {"chosen_counts", "split_keys", "scale_extreme"},
    (CHOSEN, "backward"): {"chosen_counts", "wrong_indices", "repeated_indices", "mask_views", "mask_fenced"},
    ("mask: {indices: true}", "backward"): {"repeatability", "scale_extreme", "one_key"},
    (DROPS, "forward"): {"any_probability"},
    (DROPS, "backward"): {"any_probability"},
}


def cases_run(direction):
    return {case for (_, its_direction), cases in RIGHT.items() if its_direction == direction for case in cases}


def interface_of(lines, direction="forward", **changes):
    """With the arguments that a spec of these lines declares, and small heads and tiles."""
    values = {"arch": "sm_90a", "dtype": "bf16", "head_dim": 16} | yaml.safe_load(lines)
    backward = direction == "backward"
    attention = (read_differentiated if backward else read_attention)(Spec.model_validate(values))
    declared = (backward_arguments if backward else forward_arguments)(attention)
    mask = attention.mask
    return interface(
        dtype=attention.dtype,
        head_dim_qk=attention.head_dim_qk,
        head_dim_v=attention.head_dim_v,
        mask={"left": mask.left, "right": mask.right, "align": mask.align},
        where=mask.where,
        softcap=attention.softcap,
        score=values.get("softmax", {}).get("score"),
        function=attention.function,
        offset=attention.offset,
        page=attention.page,
        rotary=attention.append and attention.append.rotary,
        direction=direction,
        arguments={each.name: (each.role, each.dtype, each.dims, each.access, each.group) for each in declared},
        **changes,
    )


class Tiled(Masks):
    def listings(self, seq_k):
        indices = self.own(self.given["indices"], "cu_seqlens_q")
        columns = indices.where(self.valid(indices, seq_k), seq_k).long()
        return torch.zeros(*indices.shape[:2], seq_k + 1).scatter_add_(2, columns, torch.ones(columns.shape))[
            :, None, :, :seq_k
        ]

    def valid(self, indices, seq_k):
        return (indices >= 0) & (indices < seq_k)

    def counts(self, seq_k):
        return self.listings(seq_k) if "indices" in self.given else 1

    def biased(self, logits):
        mask = self.given.get("attn_mask")
        return logits if mask is None or mask.dtype == torch.bool else logits + self.own(mask)[..., : logits.shape[3]]

    def loaded(self, v, hidden):
        """Under a pattern, all that the band has of a tile in which anything is seen."""
        needed, tile = ~hidden.all(-2), self.interface.tile_kv
        if self.interface.patterned:
            tiles = pad(needed, (0, -needed.shape[-1] % tile)).unflatten(-1, (-1, tile)).any(-1)
            in_band = ~TorchAttention.hidden(self, *hidden.shape[-2:]).all(0)
            needed = self.visited(tiles).repeat_interleave(tile, -1)[..., : needed.shape[-1]] & in_band
        return v.masked_fill(~needed[..., None], 0)

    def visited(self, tiles):
        return tiles


class Forward(Tiled, TorchAttention):
    def __init__(self, lines):
        super().__init__(**interface_of(lines).model_dump())

    def attend(self, results, q, k, v, scale):
        products, v, scale = self.operands(q, k, v, scale)
        hidden, counts = self.hidden(*products.shape[2:]), self.counts(k.shape[1])
        scores = TorchAttention.scores(self, products, hidden, scale)
        logits = self.biased(scores).masked_fill(hidden, -math.inf)
        sinks = self.sinks().view(-1, 1).expand(logits.shape[:3])
        row_max = pad(logits, (0, 1), value=-math.inf).amax(3)
        weights, top = (logits - row_max.nan_to_num(neginf=0).unsqueeze(3)).exp(), torch.maximum(row_max, sinks)
        shrink, sink_weight = ((logit - top.nan_to_num(neginf=0)).exp() for logit in (row_max, sinks))
        out = self.weighted_sum(weights.to(q.dtype).float() * counts * self.kept(weights), self.loaded(v, hidden))
        self.store(results, out * shrink.unsqueeze(3), top, (weights * counts).sum(3) * shrink + sink_weight)


class Backward(Tiled, RoundingBackward):
    def __init__(self, lines):
        self.interface, self.launches, self.forward = interface_of(lines, "backward"), [], Forward(lines)

    def places(self):
        whole = not self.interface.varlen and self.interface.cache == "dense"
        for index, place in enumerate(super().places()):
            self.index = None if whole else index
            yield place

    def logits(self, scores):
        logits, *derivatives = super().logits(scores)
        return self.biased(logits), *derivatives

    def differentiate(self, q, k, v, d_out, lse, delta, sums):
        if "d_attn_mask" in sums:
            hidden = self.hidden(q.shape[2], k.shape[2])
            logits = self.logits(q @ k.mT * self.scalars["scale"])[0].masked_fill(hidden, -math.inf)
            d_logits = self.weights(logits, lse) * (d_out @ self.loaded(v, hidden).mT - delta)
            self.own(sums["d_attn_mask"])[..., : k.shape[2]] = self.rounded(d_logits)
        return super().differentiate(q, k, v, d_out, lse, delta, sums)

    def weights(self, logits, lse):
        of_keys = logits.dim() == 4  # and not of the sinks
        return super().weights(logits, lse) * (self.counts(logits.shape[3]) if of_keys else 1)

    def rounded(self, tensor):
        """Each listing of a key is rounded by itself."""
        counts = torch.as_tensor(self.counts(tensor.shape[3])).clamp(min=1)
        return super().rounded(tensor / counts) * counts
