"""Cases that only a backward module has, or that it has in a form of its own."""

import math
from itertools import product

import torch

from fmhagen.verify.autograd import Upstream
from fmhagen.verify.cases.sequences import INT_MAX, clamped_offsets, offsets
from fmhagen.verify.cases.values import mask_edges, may_vanish
from fmhagen.verify.gradient_trial import RESULTS, GradientTrial, with_rows


def visible_keys(trial: GradientTrial) -> None:
    """With a dO that gives each of some rows a column of its own, dV lists the keys that those rows saw."""
    dim = trial.interface.head_dim_v
    for inputs, seen in mask_edges(trial):
        inputs.q.div_(4)
        if trial.interface.offset is not None:  # every score is then above it
            inputs.k[..., -1] = 2
            inputs.q[..., -1] = (trial.interface.offset + 4) * math.sqrt(trial.interface.head_dim_qk) / 2
        every = range(len(seen))
        for rows in dict.fromkeys([every[:dim], every[-dim:], every[:: math.ceil(len(every) / dim)]]):
            d_out = torch.zeros_like(trial.upstream(inputs).d_out)
            d_out[0, list(rows), 0, list(range(len(rows)))] = 1
            arguments, label = trial.lay_out(inputs), f"{inputs}, dO in rows {rows[0]}..{rows[-1]}"
            trial.judge(arguments, trial.pose(inputs, arguments, upstream=Upstream(d_out)), label)
            found, listed = trial.gradients(arguments)["v"][0, : seen.shape[1], 0, : len(rows)].T != 0, seen[list(rows)]
            right = not (found & ~listed).any() if may_vanish(trial.interface) else torch.equal(found, listed)
            trial.require(right, f"{label}: rows saw the wrong keys")


def one_key(trial: GradientTrial) -> None:
    """A softmax over one key is constant, so dQ and dK cancel to 0. Then the key shares its row with a sink."""
    for heads in [(1, 1), (6, 2)]:
        inputs = trial.inputs(76, 1, heads=heads)
        if "sinks" in inputs.others:
            inputs.others["sinks"].fill_(-math.inf)
        trial.check(inputs, upstream=Upstream(trial.upstream(inputs).d_out))
    if "sinks" in inputs.others:
        q, _, v = inputs = trial.inputs(1, 1, heads=(1, 1))
        for tensor, value in [(q, 0), (v, 1), (inputs.others["sinks"], 0)]:
            tensor.fill_(value)
        trial.check(inputs, "a sink of 0", upstream=Upstream(torch.ones_like(v)))


def through_the_lse(trial: GradientTrial) -> None:
    """The loss is the sum of the LSE, and then a weighted one. dV is 0."""
    for inputs in (trial.inputs(1, 1, heads=(1, 1)), trial.ragged([150, 70], [70, 200], heads=(6, 2))):
        d_out, d_lse = trial.upstream(inputs)
        assert d_lse is not None
        for weights in (torch.ones_like(d_lse), d_lse):
            trial.check(inputs, "dO of 0", upstream=Upstream(torch.zeros_like(d_out), weights))


def expanded_gradients(trial: GradientTrial) -> None:
    """As autograd gives them for a sum over all dimensions, or over all but the last: with strides of 0."""
    inputs = trial.inputs(150, 200, batch=2, heads=(6, 2))
    d_out = trial.upstream(inputs).d_out
    one = torch.ones((), device=trial.device)
    for row in (one.to(d_out.dtype), d_out[0, 0, 0]):
        arguments = trial.lay_out(inputs)
        d_lse = None if trial.interface.pointwise else one.expand(d_out.shape[:3])
        expected = trial.pose(inputs, arguments, upstream=Upstream(row.expand_as(d_out), d_lse))
        expanded = {
            name: t.expand_as(arguments[name]) for name, t in [("d_out", row), ("d_lse", one)] if name in arguments
        }
        trial.judge(arguments | expanded, expected, f"{inputs}, dO with strides {expanded['d_out'].stride()}")


def wrong_offsets(trial: GradientTrial) -> None:
    """An entry of cu_seqlens is clamped to its tensor, and tokens of no sequence get 0."""
    clamped_offsets(trial)
    for before, after in [(10, 10), (0, 333), (300, 0)]:
        _tokens_of_no_sequence(trial, before, after)

    # Such sequences overlap, and have more tiles than their tokens could fill. Only the guards can be checked.
    repeats = trial.size(12, 3)
    falling = [[0, 290, 5, INT_MAX, -9, 300, 0], [0, 100 * repeats] * repeats + [0]]
    for given, ctas, deterministic in product(falling, (None, 2), trial.modes):
        inputs = trial.inputs(50, 50, batch=len(given) - 1, heads=(4, 2))
        arguments = trial.lay_out(inputs, trial.among_nan)
        trial.call(arguments | offsets(trial, given), ctas, deterministic=deterministic)
        trial.check_guards(f"cu_seqlens {given}")


def _tokens_of_no_sequence(trial: GradientTrial, before: int, after: int) -> None:
    """They are NaN in every input that can be."""
    inputs = trial.ragged([100, 0, 200], [70, 9, 150], heads=(4, 2))
    arguments = trial.lay_out(inputs)
    expected = dict(trial.pose(inputs, arguments))
    for name, tensor in arguments.items():
        if name.startswith("cu_seqlens"):
            tensor += before
        elif name in RESULTS and name.endswith("lse"):
            arguments[name] = with_rows(tensor.mT, before, after, math.nan).mT.contiguous()
        elif trial.declared.arguments[name].packed:
            arguments[name] = with_rows(tensor, before, after, math.nan if tensor.is_floating_point() else 1)
    for name, gradient in expected.items():
        if trial.declared.arguments[name].packed:
            expected[name] = gradient.moved(lambda tensor: with_rows(tensor, before, after))
    trial.judge(arguments, expected, f"{inputs}, between {before} and {after} tokens of no sequence")
