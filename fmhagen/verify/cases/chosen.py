"""Cases about `indices`. Every key that no query has chosen is NaN."""

import torch

from fmhagen.verify.cases.masks import nan_in
from fmhagen.verify.cases.sequences import INT_MAX, INT_MIN
from fmhagen.verify.inputs import Inputs, integers
from fmhagen.verify.reference import Sight
from fmhagen.verify.trial import Trial


def chosen_counts(trial: Trial) -> None:
    """From no index to many tiles of them, and groups of heads from one to more than two tiles."""
    for chosen, heads in [(0, (2, 2)), (1, (4, 2)), (63, (64, 1)), (65, (3, 3)), (200, (130, 2)), (2048, (260, 1))]:
        inputs = trial.ragged([trial.size(9, 2), 1, 2], [trial.size(5000, 300), 200, 77], heads)
        _check(trial, inputs.having(indices=trial.masks(inputs).indices(chosen)), page_size=64)


def wrong_indices(trial: Trial) -> None:
    """An index that is negative or past the length is none, also where its offset would wrap round to a real key."""
    inputs = trial.inputs(3, 5, heads=(4, 2))
    listed = torch.tensor([[[5, 4, 6, 2], [-1, -1, -1, -1], [2, -1, -1, -1]]], dtype=torch.int32, device=trial.device)
    _check(trial, inputs.having(indices=listed))
    for chosen in (24, 200):
        _check(trial, with_wrong_indices(trial, trial.ragged([9, 4, 7], [700, 0, 77], heads=(4, 2)), chosen))


def repeated_indices(trial: Trial) -> None:
    """A key counts as often as it is listed, and every query adds to the gradients of the same few."""
    inputs = trial.inputs(150, 150, batch=2, heads=(4, 2))
    indices = trial.masks(inputs).indices(100)
    _check(trial, inputs.having(indices=torch.cat([indices, indices[..., :30], indices[..., :7]], dim=2)))
    _check(trial, inputs.having(indices=indices // 40 * 40))
    _check(trial, inputs.having(indices=indices[..., :1].repeat(1, 1, 70)))


def with_wrong_indices(trial: Trial, inputs: Inputs, chosen: int) -> Inputs:
    """Every other one."""
    indices, lengths = trial.masks(inputs).indices(chosen), [*inputs.key_counts, inputs.k.shape[1] + 5]
    wrapping = [sign * 2**power + 3 for power in range(16, 31, 2) for sign in (1, -1)]
    wrong = integers([-1, -2, -700, INT_MIN, INT_MIN + 3, INT_MAX, *lengths, *wrapping], trial.device)
    places = torch.arange(indices[..., ::2].numel(), device=trial.device)
    indices[..., ::2] = wrong[places % len(wrong)].view_as(indices[..., ::2])
    return inputs.having(indices=indices)


def _check(trial: Trial, inputs: Inputs, page_size: int | None = None) -> None:
    spoilt = nan_in(inputs, ~Sight(inputs, trial.interface).pairs()[:, 0].any(1))
    paging = {"page_size": page_size} if trial.interface.page else {}
    trial.check(inputs, arguments=trial.lay_out(spoilt, trial.among_nan, **paging))
