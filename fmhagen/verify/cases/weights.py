"""Cases about weights that have an offset and no running maximum: a sigmoid, a ReLU, or a fixed maximum."""

import math

import torch

from fmhagen.verify.cases.masks import without_bias
from fmhagen.verify.cases.values import with_sinks
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.reference import Sight
from fmhagen.verify.trial import Trial

# From the offset to the middle of the scores: towards both ends of what the weights' type can hold.
_SHIFTS: dict[str, dict[str, tuple[int, ...]]] = {
    "exp": {"bf16": (-55, 0, 50), "fp16": (-6, 0, 5)},
    "sigmoid": {"bf16": (-60, -15, 0, 6, 200), "fp16": (-6, 0, 6, 200)},
    "relu": {"bf16": (-200, -1, 0, 50), "fp16": (-200, -1, 0, 20)},
}


def far_logits(trial: Trial) -> None:
    """Scores far to each side of the offset. A small sigmoid must keep its digits, which one made of tanh does not."""
    for shift in _SHIFTS[trial.interface.function][trial.interface.dtype]:
        trial.check(_shifted(trial, shift), f"scores {shift:+} from the offset")


def any_scale(trial: Trial) -> None:
    """A hidden score times a scale of 0 is NaN, and times a negative one +inf. Q and K make up for its size."""
    interface = trial.interface
    wide = interface.dtype == "bf16" and not interface.v_is_k
    for value in (0.0, -0.2, 4.0, -4.0, 1e-3, 1000.0, *(1e-31, 1e20, -1e20) * wide):
        factor = (abs(value) * math.sqrt(interface.head_dim_qk) or 1) ** -0.5
        trial.check(trial.times(trial.inputs(150, 333), "qk", factor), scale=value)


def beyond_the_maximum(trial: ForwardTrial) -> None:
    """Far above a fixed maximum no output is finite, and far below it a row is as one that sees no key."""
    for shift in (120, -120):
        inputs = with_sinks(without_bias(trial, _shifted(trial, shift)), -math.inf)
        sees = Sight(inputs, trial.interface).pairs().any(3).mT.unsqueeze(3)
        for splits in trial.split_counts:
            out = trial.call(trial.lay_out(inputs), num_splits=splits)[0]
            wrong = out.isfinite() & sees if shift > 0 else out != 0
            trial.require(not wrong.any(), f"{inputs}: scores {shift:+} from the offset gave a plausible output")
            trial.check_guards(str(inputs))


def _shifted(trial: Trial, shift: float) -> Inputs:
    """The last column adds the same to every score."""
    interface = trial.interface
    inputs = trial.inputs(interface.tile_q + 5, 3 * interface.tile_kv + 77, heads=(4, 2))
    inputs.k[..., -1] = size = 32 if interface.q_dtype else 2  # so that Q's share is in range
    inputs.q[..., -1] = torch.tensor(((interface.offset or 0) + shift) * math.sqrt(interface.head_dim_qk) / size)
    return inputs.without("q_scale", "k_scale")
