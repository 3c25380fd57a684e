"""Cases about FP8 operands: their scales, their codes, and sums that an FP8 accumulator would truncate."""

import math

import torch

from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.verify.cases.masks import without_bias
from fmhagen.verify.cases.values import exact, with_sinks
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.quantised import scales_of_heads
from fmhagen.verify.reference import Sight

LONG = 2**17  # keys


def known_scales(trial: ForwardTrial) -> None:
    """Stored logits of 0 and 4 with a k_scale of 0.25, and a stored V of 0 and 1 with a v_scale of 0.5, give 0.366."""
    for rows in (1, 70):
        q, k, v = inputs = _flat(trial, trial.inputs(rows, 2, batch=2, heads=(4, 2))).without("q_scale")
        k.zero_()
        v[:, 0], v[:, 1] = 0, 1
        q[..., 0], k[:, 1, :, 0] = 1, 4
        trial.check(_scaled(trial, inputs, k_scale=[0.25], v_scale=[0.5]), scale=1.0)


def head_scales(trial: ForwardTrial) -> None:
    """Each head has its own, also where a tile's rows are of several heads. Then each in turn is shared or left out."""
    for rows, heads in [(1, (32, 2)), (9, (16, 1)), (3, (9, 3)), (5, (5, 5)), (70, (6, 2))]:
        scales = scales_of_heads(trial.interface, heads, trial.device)
        trial.check(inputs := trial.ragged([rows, 1], [300, 77], heads).having(**scales))
    for name, each in scales.items():
        trial.check(inputs.having(**{name: each[1:2]}))
        trial.check(inputs.without(name))


def odd_scales(trial: ForwardTrial) -> None:
    """Zero, negative, tiny and large ones side by side. Then some that the values or the softmax scale make up for."""
    inputs = exact(trial.inputs(21, 333, heads=(18, 6)))
    odd = {"q_scale": [1, -0.5, 0, 1, 0.03, -1] * 3, "k_scale": [0.1, 0, -0.2, 1e-30, 4, -4]}
    trial.check(_scaled(trial, inputs, **odd, v_scale=[-1, 0.5, 2, 1, 0, -0.7]), "odd scales", scale=1.0)
    usual, reach = trial.interface.head_dim_qk**-0.5, 1e20 if trial.interface.dtype == "bf16" else 100
    for k_scale, v_scale in [(1e-20, reach), (1e20, 1 / reach)]:
        scaled = _scaled(trial, inputs, k_scale=[k_scale], v_scale=[v_scale])
        trial.check(scaled, f"k_scale {k_scale}, v_scale {v_scale}", scale=usual / k_scale)
    stored = [name for name in "qkv" if f"{name}_scale" in trial.interface.arguments]
    for name in set(stored) & set(trial.operands):
        getattr(inputs, name).mul_(64)
    trial.check(trial.times(inputs, stored, 1 / 64), "stored values of up to 300")


def far_queries(trial: ForwardTrial) -> None:
    """A bf16 Q that fp16 does not hold, with a k_scale that makes up for it. Every third row is far smaller still."""
    for exponent in (-90, -20, 11, 17, 90):
        inputs = trial.inputs(21, 333, heads=(6, 2))
        inputs.q.mul_(2.0**exponent)
        inputs.q[:, ::3] *= 2.0**-20
        trial.check(_scaled(trial, inputs, k_scale=[2.0**-exponent]), f"q times 2^{exponent}")


def every_code(trial: ForwardTrial) -> None:
    """A head has four neighbouring magnitudes in both signs, and scales that bring those near 1."""
    values = torch.arange(256, dtype=torch.uint8).view(DTYPES[str(trial.interface.kv_dtype)]).float()
    sizes = values[:128].where(values[:128].isfinite(), 1e9).clamp(max=values[values.isfinite()].max()).view(32, 4)
    table, scales = torch.cat([sizes, -sizes], 1).to(trial.device), (1 / sizes[:, 3]).tolist()
    for keys in (1, 150):  # a lone key's V is the output
        inputs = trial.inputs(3, keys, heads=(32, 32))
        for tensor in (inputs.v, inputs.k):
            places = trial.normal(tensor.shape, torch.float32).argsort(3) % 8
            tensor.copy_(table.expand(1, keys, -1, -1).gather(3, places))
        trial.check(_scaled(trial, inputs, k_scale=scales, v_scale=scales), "every finite code")
    for name in trial.operands[1:]:
        # An infinite key has a finite effect under a cap, or if its score is negative.
        for code in (values.isnan() if name == "k" else ~values.isfinite()).nonzero()[:, 0].tolist():
            _not_finite(trial, name, code)


def long_sum(trial: ForwardTrial) -> None:
    """Equal weights in one split, and the same V for every key, which is then the output."""
    inputs = _flat(trial, trial.inputs(3, LONG, heads=(2, 1))).without("v_scale")
    inputs.v.fill_(1.125)
    trial.check(inputs, "every V 1.125", num_splits=trial.split_counts[0])


def long_mean(trial: ForwardTrial) -> None:
    """A mean of 0 in V hides a sum that is truncated. At 131,072 keys even fp32's truncation nears fp16's limit."""
    for keys in (1024, LONG if trial.interface.dtype == "bf16" else LONG // 4):
        inputs = trial.inputs(3, keys, heads=(2, 1))
        inputs.v.add_(1)
        trial.check(inputs, "V of mean 1", num_splits=trial.split_counts[0])


def _not_finite(trial: ForwardTrial, name: str, code: int) -> None:
    """The first column of an operand, and its unused rows, hold the code."""
    inputs = trial.inputs(3, 40)
    getattr(inputs, name)[..., 0] = math.nan
    arguments = trial.lay_out(inputs)
    arguments[name].view(torch.uint8).masked_fill_(arguments[name].float().isnan(), code)
    hidden = trial.call(arguments)[0][..., 0].isfinite() & Sight(inputs, trial.interface).pairs().any(3).mT
    trial.require(not hidden.any(), f"{inputs}: the code {code:#x} in {name} gave a finite output")
    trial.check_guards(str(inputs))


def _flat(trial: ForwardTrial, inputs: Inputs) -> Inputs:
    """Every score is 0, and nothing is added to it."""
    inputs.q.zero_()
    return exact(with_sinks(without_bias(trial, inputs), -math.inf))


def _scaled(trial: ForwardTrial, inputs: Inputs, **scales: list[float]) -> Inputs:
    """With those that the kernel takes."""
    taken = {name: each for name, each in scales.items() if name in trial.interface.arguments}
    return inputs.having(**{name: torch.tensor(each, device=trial.device).float() for name, each in taken.items()})
