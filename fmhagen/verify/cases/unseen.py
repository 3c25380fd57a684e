"""Cases about what a query cannot see, which must have no effect on its result."""

from dataclasses import replace

import torch

from fmhagen.verify.cases.masks import nan_in
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.inputs import integers
from fmhagen.verify.trial import Trial
from fmhagen.verify.visibility import positions

_WIDEST = 2**12  # of a side of the window that a case reaches past


def later_tokens(trial: ForwardTrial) -> None:
    """Widely spread scores keep moving the maxima of rows that share a warp with those that are compared."""
    right = trial.interface.mask.right or 0
    cut = trial.size(1000, 360) + min(right, _WIDEST)
    inputs, others = (trial.inputs(cut + 100, cut + 100, heads=(4, 2)) for _ in range(2))
    inputs.q.mul_(5 if trial.interface.offset is None else 1)  # an offset has no maxima, and they might overflow
    for tensor, other in zip(inputs, others, strict=True):
        other[:, :cut] = tensor[:, :cut]
    others.q[:, cut:] *= 20
    changed, rows = replace(inputs, q=others.q, k=others.k, v=others.v), slice(max(cut - right, 0))
    for splits in trial.split_counts:
        before, after = (trial.call(trial.lay_out(each), num_splits=splits) for each in (inputs, changed))
        pairs = zip(before[1:], after[1:], strict=True)
        same = torch.equal(before[0][:, rows], after[0][:, rows])
        same = same and all(torch.equal(first[..., rows], second[..., rows]) for first, second in pairs)
        trial.require(same, f"{inputs}: other tokens from {cut} on changed the bits of earlier rows")
        trial.check_guards(str(inputs))


def unseen_keys(trial: Trial) -> None:
    """Keys that no row of their sequence sees are NaN: a server reuses the pages that a window has left."""
    mask, tile_q, tile_kv = trial.interface.mask, trial.interface.tile_q, trial.interface.tile_kv
    reach = min(mask.open_side or 0, _WIDEST)
    for unseen in (1, 8, 25, tile_kv - 1, tile_kv, 2 * tile_kv + 43):
        for rows in ([4, 1, 2], [tile_q + 3, 70, 0]):
            keys = [count + reach + unseen + 5 * index for index, count in enumerate(rows)]
            inputs = trial.ragged(rows, keys, heads=(4, 2))
            row_counts, key_counts = (integers(each, trial.device) for each in (inputs.row_counts, inputs.key_counts))
            seen = positions(mask, slice(0, max(rows)), max(keys), row_counts, key_counts).seen[:, 0]
            exists = torch.arange(max(rows), device=trial.device) < row_counts[:, None]
            spoilt = nan_in(inputs, ~(seen & exists[..., None]).any(1))
            trial.check(inputs, "NaN in the keys that no row sees", trial.lay_out(spoilt))
