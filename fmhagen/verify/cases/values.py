"""Cases about the softmax: which keys it sees, and logits far from the usual."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.interface import Interface
from fmhagen.verify.cases.masks import without_bias
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.quantised import fp8_type
from fmhagen.verify.reference import Sight, attention
from fmhagen.verify.trial import Trial
from fmhagen.verify.visibility import is_biased


def visible_keys(trial: ForwardTrial) -> None:
    """With equal scores and a one-hot V, a row's output lists the keys that it saw, and is 0 if it saw none."""
    interface, dim = trial.interface, trial.interface.head_dim_v
    heads = 1 if interface.offset is None else 8  # one weight, rounded twice, may miss by chance what a mean does not
    for inputs, seen in mask_edges(trial, heads):
        q, k, v = inputs
        keys = torch.arange(k.shape[1], device=trial.device)
        if interface.offset is None:
            q.zero_()
        else:  # above the offset, and unequal, since the weights' roundings would otherwise add up
            inputs = inputs.without("q_scale", "k_scale")
            q.tanh_().add_(interface.offset + 3.5).mul_(math.sqrt(interface.head_dim_qk))
        for tensor in (k, v):
            tensor.zero_()[0, keys, 0, keys % min(dim, tensor.shape[3])] = 1
        listed = seen.float() @ v[0, :, 0].float() != 0
        found = trial.check(inputs)[0, :, 0] != 0
        right = not (found & ~listed).any() if may_vanish(interface) else torch.equal(found, listed)
        trial.require(right, f"{inputs}: rows saw the wrong keys")


def may_vanish(interface: Interface) -> bool:
    """A custom score, or a cap below the offset, can give a key so little weight that it rounds to 0."""
    return bool(interface.score or (interface.softcap and interface.offset))


def mask_edges(trial: Trial, heads: int = 1) -> Iterator[tuple[Inputs, torch.Tensor]]:
    """Problems of one KV head that reach both edges of the mask, each with the keys that its first head's rows use."""
    dim, tile_q, mask = trial.interface.head_dim_v, trial.interface.tile_q, trial.interface.mask
    past_window = min(max(mask.left or 0, mask.right or 0), 2**12) + 2 * tile_q + 3
    shapes = [(1, 2), (2, 1), (dim, dim), (2 * tile_q + 3, dim - 1), (tile_q + 3, 3 * dim + 1)]
    for seq_q, seq_k in [*shapes, (past_window, past_window + 7)]:
        inputs = with_sinks(trial.inputs(seq_q, seq_k, heads=(heads, 1)), 0)
        sight = Sight(inputs, trial.interface)
        kept = sight.of(slice(None), slice(0, seq_q)).kept
        yield inputs, (sight.pairs() if kept is None else sight.pairs() & (kept > 0))[0, 0]


def negative_logits(trial: Trial) -> None:
    """Every score is far below any finite stand-in for -inf that a kernel might start from."""
    inputs = with_sinks(exact(trial.inputs(130, 300)), -math.inf)
    adds = trial.interface.score or is_biased(trial.interface)
    size = 8 if adds else 32  # at 32, fp32 has no digits left for what is added
    inputs.q.fill_(size)
    inputs.k.fill_(-size)
    trial.check(inputs)


def growing_maximum(trial: Trial) -> None:
    """Scores that rise with each KV tile, by steps on both sides of a threshold for rescaling."""
    interface = trial.interface
    for step in (0.5, 3, 5.4, 22, 100):
        inputs = trial.inputs(interface.tile_q + 5, 9 * interface.tile_kv - 3, heads=(3, 1))
        q, k, _ = inputs = exact(inputs.without("q_scale", "k_scale"), 2 if interface.q_dtype else 0.25)
        rows, keys = (torch.arange(tensor.shape[1], device=trial.device) for tensor in (q, k))
        # In the first head every row rises. In the second some fall, and in the third a few rise alone in their warp.
        q[0, :, :, -1] = 256 * torch.stack([torch.ones_like(rows), rows % 3 - 1, (rows % 37 == 5).long()], dim=1)
        k[0, :, 0, -1] = keys // interface.tile_kv * (step * math.sqrt(interface.head_dim_qk) / 256)
        if "indices" in inputs.others:
            inputs = inputs.having(indices=inputs.others["indices"].sort().values)
        trial.check(inputs, f"steps of {step}", num_splits=2 if interface.decode else None)  # several tiles a split


def scale(trial: Trial) -> None:
    """A masked score of -inf times a scale of 0 is NaN, and times a negative one is +inf."""
    inputs = exact(trial.inputs(150, 333))
    for value in (0.0, -0.2, 1e-30, 1e-42, 4.0, -4.0):
        trial.check(inputs, scale=value)
    trial.check(without_bias(trial, inputs), scale=1000.0)


def scale_extreme(trial: Trial) -> None:
    """At this size, the rounding error of the scaled maximum is enough to overflow an exponential."""
    inputs = without_bias(trial, exact(trial.inputs(150, 333)))
    for value in (1e30, -1e30):
        trial.check(inputs, scale=value)


def huge_logits(trial: Trial) -> None:
    """Logits from 1e6 up under an ordinary scale, where the rounding of a maximum is worth many powers of two."""
    wide = torch.finfo(DTYPES[trial.interface.dtype]).max > 2**60
    for power in (10, 11, 12, 13, *(16, 24, 50) * wide):
        inputs = without_bias(trial, exact(trial.inputs(150, 3 * trial.interface.tile_kv + 77, heads=(4, 2))))
        # Beside an FP8 cache a Q in bf16 takes both factors, so that the scale stays ordinary.
        inputs = trial.times(inputs, "qq" if wide and trial.interface.kv_dtype else "qk", 2.0**power)
        if "sinks" in inputs.others:
            inputs.others["sinks"].mul_(4.0**power / 2)
        for value in (None, 1.3):
            trial.check(inputs, f"Q and K times 2^{power}", scale=value)


def largest_values(trial: ForwardTrial) -> None:
    """A mean of fp16's largest value can round past it. A true infinity must still show."""
    q, _, v = inputs = with_sinks(trial.inputs(300, 300), -math.inf)
    q.mul_(3)
    most = torch.finfo(fp8_type(trial.interface, "v") or v.dtype).max
    v.fill_(most)[..., ::2].neg_()
    trial.check(trial.times(inputs.without("v_scale"), "v", torch.finfo(v.dtype).max / most))
    v[..., :2] *= math.nan if trial.interface.kv_dtype == "e4m3" else math.inf  # that has no infinity
    sees = Sight(inputs, trial.interface).pairs().any(3).mT.unsqueeze(3)
    for splits in trial.split_counts:
        out = trial.call(trial.lay_out(inputs), num_splits=splits)[0]
        trial.require(not (out[..., :2].isfinite() & sees).any(), f"{inputs}: an infinite V gave a finite output")


def nan_key(trial: ForwardTrial) -> None:
    """Each sequence has one NaN in K, at a place of its own. Every row that sees it is NaN, whatever the score does.

    So is no other, unless a condition or an `attn_mask` hides the key: such a key must be finite.
    """
    count, batch = 2 * trial.interface.tile_kv, 12
    inputs = trial.inputs(count, count, batch, heads=(1, 1))
    sequences = torch.arange(batch, device=trial.device)
    inputs.k[sequences, sequences * 21 % count, 0, -1] = math.nan
    wanted = attention(inputs, trial.interface, 1.0)[1].isnan()
    judged = wanted if trial.interface.patterned else torch.ones_like(wanted)
    for splits in trial.split_counts:
        out, *statistics = trial.call(trial.lay_out(inputs), num_splits=splits)
        shown = out.isnan().all(3).mT[wanted].all()
        exact = all(torch.equal(each.isnan() & judged, wanted) for each in statistics[-1:])
        trial.require(bool(shown) and exact, f"{inputs}: the rows that see a NaN key are not those that are NaN")
        trial.check_guards(str(inputs))


def softcap(trial: Trial) -> None:
    """Scores about as large as the cap, where tanh bends."""
    inputs = exact(trial.inputs(150, 333))
    for spread in (0.2, 1, -3):
        trial.check(inputs, scale=spread * (trial.interface.softcap or 0) / math.sqrt(trial.interface.head_dim_qk))


def sinks(trial: Trial) -> None:
    """From no sink to one that takes everything. Where a row sees no key, its LSE is the sink."""
    logits = [-math.inf, -1e4, -20, 0, 5, 30, 1e4, 2]
    for seq_q, seq_k in [(2, 1), (150, 333), (333, 150), (1, 2000), (70, 0)]:
        inputs = trial.inputs(seq_q, seq_k, batch=2, heads=(len(logits), 2))
        inputs.others["sinks"].copy_(torch.tensor(logits))
        trial.check(inputs)
    trial.check(with_sinks(trial.inputs(150, 333), -84), "with sinks whose weights are subnormal")


def exact(inputs: Inputs, step: float = 0.25) -> Inputs:
    """Q and K in whole steps. Their scores are exact, so a large scale has no rounding error to magnify."""
    for tensor in (inputs.q, inputs.k):
        tensor.div_(step).round_().mul_(step)
    return replace(inputs, exact=True)


def with_sinks(inputs: Inputs, logit: float) -> Inputs:
    if "sinks" in inputs.others:
        inputs.others["sinks"].fill_(logit)
    return inputs
