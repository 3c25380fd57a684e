"""Cases about a cache that sequences have places in, or that a call writes."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fmhagen.runtime.interface import Interface
from fmhagen.verify.cases.sequences import INT_MAX, INT_MIN
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.inputs import Arguments, Inputs, integers
from fmhagen.verify.judge import rounding_step

NEW_KEYS = 3


def wrong_places(trial: ForwardTrial) -> None:
    """A slot out of range has no keys, and so has a start past the end. A negative start is 0."""
    inputs = trial.ragged([70] * 7, [150, 0, 0, 0, 0, 0, 99])
    arguments = trial.lay_out(inputs, trial.among_nan)
    arguments["seqlens_k"][1:6] = 100
    arguments["cache_slots"][1:4] = integers([-1, len(arguments["k"]), INT_MIN], trial.device)
    arguments["cache_starts"][[0, 4, 5, 6]] = integers([-9, 101, INT_MAX, INT_MIN], trial.device)
    trial.check(inputs, "wrong slots and starts", arguments)


def appended(trial: ForwardTrial) -> None:
    """The new keys, rotated, are all that changes in the cache. Those past its end are left out."""
    head_dim = trial.interface.head_dim_qk
    for rows, pairs in ((1, head_dim // 16 * 8), (NEW_KEYS, 8), (70, max(head_dim // 32 * 8, 8))):
        _append(trial, trial.ragged([rows] * 4, [NEW_KEYS, 129, 66, 192], heads=(6, 2)), pairs)

    inputs = trial.inputs(2, 192, batch=3)
    arguments = trial.lay_out(inputs, trial.among_nan, spare=0)
    trial.check(inputs, "a full cache", arguments | {"seqlens_k": integers([192, 193, INT_MAX], trial.device)})
    negative = integers([-1, -2, INT_MIN], trial.device)
    arguments = trial.lay_out(inputs, trial.among_nan)
    trial.check(replace(inputs, keys=[0] * 3), "negative lengths", arguments | {"seqlens_k": negative})


def _append(trial: ForwardTrial, inputs: Inputs, pairs: int) -> None:
    """`inputs` has the keys that the call is to leave, and its queries, before they are rotated."""
    interface, (q, k, v) = trial.interface, inputs
    steps, sequences = torch.arange(NEW_KEYS, device=q.device), torch.arange(len(q), device=q.device)[:, None]
    last = sequences, integers(inputs.key_counts, q.device)[:, None] - NEW_KEYS + steps
    new = {"k_new": k[last]} | ({} if interface.v_is_k else {"v_new": v[last]})
    first = trial.lay_out(inputs)["seqlens_k"] + 1 - NEW_KEYS
    if interface.rotary:
        angles = trial.normal((300, pairs), torch.float32)
        new |= {"rotary_cos": angles.cos().to(q.dtype), "rotary_sin": angles.sin().to(q.dtype)}
        moves = (interface.mask.left, interface.mask.right) != (None, None)
        k[last] = rotated(k[last], first[:, None] + steps, new, interface)
        places = first[:, None] + moves * torch.arange(q.shape[1], device=q.device)
        inputs = replace(inputs, q=rotated(q, places, new, interface))

    caches = trial.operands[1:]
    wanted, before = trial.lay_out(inputs), trial.lay_out(_without(inputs, last), trial.among_nan)
    arguments = before | new | {"q": q, "seqlens_k": first}
    label = f"{inputs}, {NEW_KEYS} new keys"
    with trial.keeping_inputs():
        trial.check(inputs, f"{NEW_KEYS} new keys", arguments)
    for name in caches:
        step = rounding_step(float(k.abs().max()), k.dtype) if interface.rotary and name == "k" else 0
        same = torch.allclose(arguments[name], wanted[name], rtol=0, atol=step, equal_nan=True)
        trial.require(same, f"{label}: {name} does not hold what it did and the new rows")
    trial.check_guards(label)


def _without(inputs: Inputs, rows: tuple[Tensor, Tensor]) -> Inputs:
    nan = inputs.k.new_full((), math.nan)
    return replace(inputs, k=inputs.k.index_put(rows, nan), v=inputs.v.index_put(rows, nan))


def rotated(tensor: Tensor, positions: Tensor, angles: Arguments, interface: Interface) -> Tensor:
    """Each pair of columns is a complex number."""
    turns = torch.complex(angles["rotary_cos"].double(), angles["rotary_sin"].double())[positions].unsqueeze(2)
    pairs, result = turns.shape[-1], tensor.double()
    interleaved = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    real, imaginary = interleaved if interface.rotary == "interleaved" else (slice(0, pairs), slice(pairs, 2 * pairs))
    turned = torch.complex(result[..., real], result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(tensor.dtype)
