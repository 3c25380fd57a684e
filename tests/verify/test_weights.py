"""The verifier must pass right kernels with a sigmoid, a ReLU or a fixed maximum, and catch wrong ones."""

import math

import pytest
import torch

from fmhagen.emulate.schedule import LATE
from fmhagen.verify import reference, runs_of, verify
from fmhagen.verify.autograd import Upstream
from fmhagen.verify.gradient_judge import expected_gradients
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.judge import Expected
from tests.support.fake_weights import OffsetAttention, PointwiseBackward
from tests.verify.masked_kernels import interface_of
from tests.verify.quick import finds
from tests.verify.weighed_kernels import BIASED, FIXED, RELU, RIGHT, SIGMOID, kernel_of


@pytest.mark.parametrize(("lines", "direction"), RIGHT, ids=range(len(RIGHT)))
def test_a_right_kernel_passes(lines, direction):
    outcomes = list(verify(kernel_of(lines, direction), RIGHT[lines, direction]))
    assert [f"{outcome.case}: {miss}" for outcome in outcomes for miss in outcome.misses] == []
    assert {outcome.case for outcome in outcomes if outcome.checks} == RIGHT[lines, direction]


class SigmoidByTanh(OffsetAttention):
    def weigh(self, logits):
        return 0.5 * torch.tanh((logits - self.interface.offset) / 2) + 0.5


class NoOffset(OffsetAttention):
    def weigh(self, logits):
        return super().weigh(logits + self.interface.offset)


class DropsNaN(OffsetAttention):
    def weigh(self, logits):
        return super().weigh(logits).nan_to_num(0)


class Saturates(OffsetAttention):
    def weigh(self, logits):
        return super().weigh(logits).clamp(max=65504)


class DeadRowsKeepTheOffset(OffsetAttention):
    def fixed_maximum(self, row_sum):
        return torch.full_like(row_sum, self.interface.offset)


class SlopeIsTheWeight(PointwiseBackward):
    def slopes(self, weights):
        return weights


class SlopeOfRoundedWeights(PointwiseBackward):
    def slopes(self, weights):
        return super().slopes(self.rounded(weights))


class PassesEverything(PointwiseBackward):
    def slopes(self, weights):
        return torch.ones_like(weights)


@pytest.mark.parametrize(
    ("kind", "lines", "case", "words"),
    [
        (SigmoidByTanh, SIGMOID, "far_logits", "relative error"),
        (NoOffset, SIGMOID, "whole_tiles", "relative error"),
        (NoOffset, FIXED, "whole_tiles", "lse is"),
        (DropsNaN, RELU, "nan_key", "NaN"),
        (Saturates, FIXED, "beyond_the_maximum", "plausible"),
        (DeadRowsKeepTheOffset, FIXED, "sinks", "lse is -inf"),
        (SlopeIsTheWeight, SIGMOID, "far_logits", "d_q has relative error"),
        (SlopeOfRoundedWeights, SIGMOID, "far_logits", "d_q has relative error"),
        (PassesEverything, BIASED, "whole_tiles", "d_attn_mask"),
    ],
)
def test_a_wrong_kernel_is_caught(kind, lines, case, words):
    assert finds(words, case, kernel_of(lines, "backward" if issubclass(kind, PointwiseBackward) else "forward", kind))


def one_query(*logits):
    """With a scale of 1. V is one-hot, so the output lists the weights."""
    q, k = torch.zeros(1, 1, 1, 16), torch.zeros(1, len(logits), 1, 16)
    q[..., 0], k[0, :, 0, 0] = 1, torch.tensor(logits)
    return Inputs(q.bfloat16(), k.bfloat16(), torch.eye(len(logits), 16).view(k.shape).bfloat16())


@pytest.mark.parametrize(
    ("softmax", "weights"),
    [
        ("function: sigmoid, offset: 1", [1 / (1 + math.e**2), 0.5, 1 / (1 + math.e**-2)]),
        ("function: relu, offset: 0.5", [0, 0.5, 2.5]),
        ("offset: 7", torch.tensor([-1.0, 1, 3]).softmax(0).tolist()),
    ],
)
def test_the_reference_weighs_as_the_spec_says(softmax, weights):
    out, _ = reference.attention(one_query(-1, 1, 3), interface_of(f"softmax: {{{softmax}}}"), 1.0)
    assert out[0, 0, 0, :3].tolist() == pytest.approx(weights)


@pytest.mark.parametrize(("peak", "lost"), [(-64, True), (-56, False), (56, False), (64, True)])
def test_only_rows_out_of_a_fixed_maximums_reach_go_unjudged(peak, lost):
    expected = Expected.of(one_query(peak + 4, -200), interface_of("softmax: {offset: 4}"), 1.0)
    assert any(expected.misses(torch.full_like(expected.out, math.nan))) != lost


def test_either_slope_is_right_at_relus_corner_and_nowhere_else():
    inputs, d_out = one_query(0.5, 0.25, 2), torch.ones(1, 1, 1, 16).bfloat16()
    d_k = expected_gradients(inputs, Upstream(d_out), interface_of("softmax: {function: relu, offset: 0.5}"), 1.0)[0][
        "k"
    ]
    for slopes, right in [((0, 0, 1), True), ((1, 0, 1), True), ((0, 1, 1), False), ((0, 0, 0), False)]:
        found = torch.tensor(slopes).view(1, 3, 1, 1) * inputs.q
        assert (d_k.judge("d_k", found)[1] is None) == right


def test_other_schedules_repeat_only_cases_that_apply():
    runs = runs_of(interface_of(SIGMOID), None, [LATE])
    assert [run.case for run in runs if run.schedule] == ["many_tiles", "visible_keys"]
