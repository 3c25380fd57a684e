"""Cases about `where` and its labels."""

from dataclasses import replace

import torch
from torch import Tensor

from fmhagen.verify.cases.sequences import INT_MAX, INT_MIN
from fmhagen.verify.inputs import Inputs, integers
from fmhagen.verify.trial import Trial
from fmhagen.verify.visibility import labels_of


def label_edges(trial: Trial) -> None:
    """Runs that end at a tile's edge and beside it, lone keys in a run, and labels that change with every key."""
    inputs, tile = _problem(trial)
    keys = torch.arange(inputs.k.shape[1], device=trial.device)
    patterns = {f"runs that end at tiles {shift:+}": (keys + 2 * tile - shift) // (2 * tile) for shift in (-1, 0, 1)}
    patterns["runs that fall"] = 3 - keys // (tile + 9)
    patterns["a run that comes again"] = keys // tile % 2
    patterns["lone keys"] = 1 - (keys % (2 * tile + 1) == tile - 1).int()
    patterns["no runs"] = keys * keys % 7
    for note, label in patterns.items():
        trial.check(_labelled(trial, inputs, label), note)


def extreme_labels(trial: Trial) -> None:
    """Negative and huge values, whose sums wrap, and some that only all 32 bits tell apart."""
    inputs, tile = _problem(trial)
    keys = torch.arange(inputs.k.shape[1], device=trial.device)
    for values in (
        [INT_MAX, -1, INT_MIN, 0, INT_MAX - 1, INT_MIN + 1, -7],
        [2**24, 2**24 + 1, 1, 2**16 + 1, 2**16, -(2**16), 2**30],
    ):
        for run in (tile + tile // 2, 11):
            label = integers(values, trial.device)[keys // run % len(values)]
            trial.check(_labelled(trial, inputs, label), f"labels {values} in runs of {run}")


def long_condition(trial: Trial) -> None:
    """Hundreds of tiles each way, of which some rows are judged. In a backward module only those have a dO."""
    count = trial.size(2**15, 36 * trial.interface.tile_kv) + 77
    inputs = trial.inputs(count, count, heads=(2, 1))
    rows = min(140, count // 16)
    starts = [0, *(count * eighths // 8 - rows // 2 for eighths in (1, 2, 4, 7)), count - rows]
    trial.check(replace(inputs, part=[slice(start, start + rows) for start in starts]), "in part")


def _problem(trial: Trial) -> tuple[Inputs, int]:
    """And the larger side of a tile. Where the sequences may differ, the second has more queries than keys."""
    tile = max(trial.interface.tile_q, trial.interface.tile_kv)
    return trial.ragged([5 * tile + 3, 2 * tile], [5 * tile + 3, tile + 5]), tile


def _labelled(trial: Trial, inputs: Inputs, label: Tensor) -> Inputs:
    """Each further label is moved along by a third."""
    names, labels = labels_of(trial.interface), label.int().repeat(len(inputs.q), 1)
    return inputs.having(**{name: labels.roll(i * len(label) // 3, 1) for i, name in enumerate(names)})
