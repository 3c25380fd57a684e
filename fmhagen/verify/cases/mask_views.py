"""Cases about where masks, labels and indices lie in memory."""

import math

from torch import Tensor
from torch.nn.functional import pad

from fmhagen.verify.cases.chosen import with_wrong_indices
from fmhagen.verify.cases.masks import broadcasts, scores_shape
from fmhagen.verify.cases.views import check_fenced, check_without_copy, far_apart
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.trial import Trial
from fmhagen.verify.visibility import chooses_keys, mask_tensors_of


def mask_views(trial: Trial) -> None:
    """Any address and any strides but the last, with no copy. A bias lies among NaN, and is NaN past a length."""
    names, tile_kv = mask_tensors_of(trial.interface), trial.interface.tile_kv
    for keys in (3 * tile_kv, 2 * tile_kv + 13):
        inputs = _unshared(trial, trial.ragged([70, 9], [keys, tile_kv + 3], heads=(4, 2)))
        for start, step in [(0, 64), (1, 64), (2, 2), (3, 1), (4, 4)]:
            arguments = trial.lay_out(inputs, spare=0)
            arguments |= {name: _in_wider_rows(arguments[name], start, step) for name in names}
            if "seqlens_k" in arguments and "attn_mask" in names and arguments["attn_mask"].is_floating_point():
                for bias, length in zip(arguments["attn_mask"], inputs.key_counts, strict=True):
                    bias[..., length:] = math.nan
            check_without_copy(trial, inputs, f"from element {start}, in rows of a multiple of {step}", arguments)

    inputs = _unshared(trial, trial.inputs(70, 150, batch=2, heads=(4, 2)))
    arguments = trial.lay_out(inputs)
    arguments |= {name: arguments[name].transpose(0, -2).contiguous().transpose(0, -2) for name in names}
    check_without_copy(trial, inputs, "the batch innermost", arguments)

    inputs = inputs.having(**{name: inputs.others[name][:1].expand_as(inputs.others[name]) for name in names})
    arguments = trial.lay_out(inputs)
    arguments |= {name: arguments[name][:1].expand_as(arguments[name]) for name in names}
    check_without_copy(trial, inputs, "stride 0 in the batch", arguments)


def mask_offsets(trial: Trial) -> None:
    """Strides that take their offsets past 2^31 elements."""
    inputs = _unshared(trial, trial.inputs(70, 150, batch=2))
    plain = trial.lay_out(inputs)
    for name in mask_tensors_of(trial.interface):
        for dim in range(trial.interface.arguments[name].packed, plain[name].dim() - 1):
            far = far_apart({name: plain[name]}, dim)
            check_without_copy(trial, inputs, f"a large stride in dimension {dim} of {name}", plain | far)
            del far  # gigabytes


def mask_fenced(trial: Trial) -> None:
    """As `fenced`, with each broadcast of a mask, with wrong indices, and with queries that have no key's label."""
    problems = [trial.ragged([150, 3], [5, 1]), trial.inputs(1, 2 * trial.interface.tile_kv + 1)]
    if chooses_keys(trial.interface):
        problems = [with_wrong_indices(trial, inputs, 65) for inputs in problems]
    if "attn_mask" in trial.interface.arguments:
        problems += broadcasts(trial, trial.inputs(3, 5, batch=2))
    for inputs in problems:
        check_fenced(trial, inputs)


def _unshared(trial: Trial, inputs: Inputs) -> Inputs:
    shared = "attn_mask" in inputs.others
    return inputs.having(attn_mask=trial.masks(inputs).mask(scores_shape(inputs))) if shared else inputs


def _in_wider_rows(tensor: Tensor, start: int, step: int) -> Tensor:
    """Their length is an odd multiple of `step`."""
    end = start + tensor.shape[-1]
    width = step * (math.ceil(end / step) | 1)
    return pad(tensor, (start, width - end), value=math.nan if tensor.is_floating_point() else 1)[..., start:end]
