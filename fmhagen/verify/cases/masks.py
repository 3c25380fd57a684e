"""Cases about `attn_mask`, and those that it shares with `where` and `indices`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from fmhagen.runtime.call.checks import MAX_POSITIONS
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.inputs import Inputs, lay_out
from fmhagen.verify.reference import Sight
from fmhagen.verify.trial import Trial
from fmhagen.verify.visibility import is_biased, labels_of, positions


def full_blocks(trial: Trial) -> None:
    """The mask shows all and the labels are all alike, so in the last tiles only the lengths hide anything."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    for rows, keys in [([101], [129]), ([2 * tile_q + 1, 3], [3 * tile_kv - 1, tile_kv + 1])]:
        for label in (1, 0) if labels_of(trial.interface) else (1,):
            inputs = trial.ragged(rows, keys)
            inputs = showing(trial, inputs, inputs.k.new_ones(max(keys), dtype=torch.bool), label, label)
            if isinstance(trial, ForwardTrial) and len(rows) == 1 and trial.interface.offset is None:
                inputs.q.zero_()
                inputs.v.copy_(torch.arange(max(keys)).view(-1, 1, 1))
            trial.check(inputs, "nothing masked")


def dead_rows(trial: Trial) -> None:
    """Rows with every key hidden: one, whole tiles of them, a head, a sequence, and all."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    inputs = trial.inputs(3 * tile_q + 9, 2 * tile_kv + 5, batch=3, heads=(4, 2))
    seen = _seen_of(trial.masks(inputs).mask(scores_shape(inputs)))
    seen[0, :, 3] = seen[0, :, tile_q : 3 * tile_q] = seen[1, 1] = seen[2] = False
    dtype = inputs.others["attn_mask"].dtype
    least = [torch.finfo(dtype).min] if dtype in (torch.bfloat16, torch.float32) else []
    for hiding in (-math.inf, *least):
        trial.check(inputs.having(attn_mask=_mask_of(seen, dtype, hiding)), f"hidden by {hiding:.3g}")
    trial.check(inputs.having(attn_mask=_mask_of(torch.zeros_like(seen[:1, :1]), dtype)), "all hidden")


def mask_broadcasts(trial: Trial) -> None:
    """Each of the batch, the heads and the rows is the mask's own, or shared."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    for rows in ([2 * tile_q + 3, 70], [3, 1]):
        for inputs in broadcasts(trial, trial.ragged(rows, [4 * tile_kv + 7, tile_kv + 9], heads=(6, 2))):
            trial.check(inputs)


def dense_bias(trial: Trial) -> None:
    """A bias that hides nothing: random, then rising from key to key, then so low in places that it might."""
    inputs = trial.inputs(150, 3 * trial.interface.tile_kv + 77, batch=2, heads=(4, 2))
    default, shape = inputs.others["attn_mask"], scores_shape(inputs)
    noise = trial.normal(shape, torch.float32)
    biases = {"random": noise, "random, times 4": 4 * noise, "rising": noise + noise.new_ones(shape).cumsum(3) / 4}
    # In a row that has no other key, fp32 would lose the scores beside such a bias.
    low = default.isneginf() & Sight(inputs, trial.interface).pairs().any(3, keepdim=True)
    for value in {max(each, torch.finfo(default.dtype).min) for each in (-1e4, -1e9, -1e38)}:
        biases[f"{value:.3g} for -inf"] = default.expand_as(low).masked_fill(low, value)
    for note, bias in biases.items():
        trial.check(inputs.having(attn_mask=bias.to(default.dtype)), note)


def skipped_tiles(trial: Trial) -> None:
    """Keys that are far from any that is seen are NaN, which shows whether their tiles are visited."""
    margin = 2 * trial.interface.tile_kv
    start = max(margin, 2 * trial.interface.tile_q)
    count = 2 * start + 4 * margin + 7
    keys = torch.arange(count, device=trial.device)
    outside = (keys < start) | (keys >= start + 4 * margin)
    # A condition may be judged by the range of a tile's labels, so there all of the queries have the same one.
    for rows in (70,) if trial.interface.where else (70, count):
        for labels in [(1, 0), (0, 1)] if labels_of(trial.interface) else [(1, 0)]:
            inputs = showing(trial, trial.inputs(rows, count, heads=(4, 2)), outside, *labels)
            near = max_pool1d(_visited(trial, inputs).float().view(1, -1), 2 * margin + 1, 1, margin).bool()
            trial.check(inputs, f"NaN in {int((~near).sum())} keys", trial.lay_out(nan_in(inputs, ~near)))


def changed_masks(trial: Trial) -> None:
    """The mask, the labels and the indices are written in place, between calls and between replays of a graph."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    inputs = trial.ragged([3 * tile_q + 9, 70], [6 * tile_kv + 5, 300], heads=(4, 2))
    arguments = trial.lay_out(inputs)
    trial.check(inputs, arguments=arguments)
    graph = trial.graph_of(arguments) if trial.device.type == "cuda" else None
    for _ in range(2):
        masks = trial.masks(inputs).tensors()
        inputs = inputs.having(**masks)
        laid_out = lay_out(inputs, trial.interface)
        for name in masks:
            arguments[name].copy_(laid_out[name])
        trial.check(inputs, "written in place", arguments)
        if graph:
            trial.require(trial.same(trial.call(arguments), graph()), f"{inputs}: a CUDA graph missed the change")


def most_positions(trial: ForwardTrial) -> None:
    """As many keys as a mask may have. Only the last have a V, as a sum over all would lose too many digits."""
    inputs = trial.inputs(3, trial.size(MAX_POSITIONS, 2**12), heads=(1, 1))
    inputs = trial.times(inputs, "v", 256)
    inputs.v[:, : -(2**11)] = 0
    trial.check(inputs, arguments=trial.lay_out(inputs, spare=0))


def broadcasts(trial: Trial, inputs: Inputs) -> Iterator[Inputs]:
    *leading, keys = scores_shape(inputs)
    for shape in product(*((1, size) for size in leading)):
        yield inputs.having(attn_mask=trial.masks(inputs).mask((*shape, keys)))


def showing(trial: Trial, inputs: Inputs, keys: Tensor, inside: int, outside: int) -> Inputs:
    """Any mask shows just these keys. They have the label `inside`, and the other keys `outside`."""
    labels = torch.where(keys, inside, outside).int().repeat(len(inputs.q), 1)
    inputs = inputs.having(**dict.fromkeys(labels_of(trial.interface), labels))
    if (mask := inputs.others.get("attn_mask")) is None:
        return inputs
    return inputs.having(attn_mask=_mask_of(keys.expand_as(mask), mask.dtype).contiguous())


def without_bias(trial: Trial, inputs: Inputs) -> Inputs:
    """Any bias only hides. Beside huge logits, fp32 has no digits left for what it adds."""
    if is_biased(trial.interface):
        inputs.others["attn_mask"].masked_fill_(inputs.others["attn_mask"].isfinite(), 0)
    return inputs


def nan_in(inputs: Inputs, keys: Tensor) -> Inputs:
    """`keys` is (batch, seq_k)."""
    k, v = (tensor.masked_fill(keys[..., None, None], math.nan) for tensor in (inputs.k, inputs.v))
    return replace(inputs, k=k, v=v)


def scores_shape(inputs: Inputs) -> tuple[int, int, int, int]:
    return len(inputs.q), inputs.q.shape[2], inputs.q.shape[1], inputs.k.shape[1]


def _visited(trial: Trial, inputs: Inputs) -> Tensor:
    """The keys of one sequence that are seen. A tile of rows that see nothing visits the last of its band."""
    sight, (_, _, rows, keys) = Sight(inputs, trial.interface), scores_shape(inputs)
    seen = sight.pairs()[0]
    band = positions(trial.interface.mask, slice(0, rows), keys, sight.row_counts, sight.key_counts)
    last = (band.seen[0, 0] * band.k).amax(1)
    return seen.any(1).any(0).index_fill(0, last[~seen.any(2).all(0)], True)


def _seen_of(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask.isfinite()


def _mask_of(seen: Tensor, dtype: torch.dtype, hiding: float = -math.inf) -> Tensor:
    return seen if dtype == torch.bool else torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, hiding)
