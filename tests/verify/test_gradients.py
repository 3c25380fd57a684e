"""The verifier must pass a backward module that is right, and each case must catch the fault that it is there for."""

import itertools
import math

import pytest
import torch

from fmhagen.runtime.interface import Mask
from fmhagen.verify import autograd, run_case, verify
from fmhagen.verify.autograd import Upstream, gradients
from fmhagen.verify.cases import GRADIENT_CASES, cases_for
from fmhagen.verify.gradient_judge import expected_gradients
from fmhagen.verify.gradient_trial import GradientTrial
from fmhagen.verify.inputs import Inputs
from tests.support.fakes import ALIBI, CAUSAL, PADDED, V_IS_K, VARLEN, TorchAttention, interface, taking
from tests.verify import masked_kernels, weighed_kernels
from tests.verify.quick import finds
from tests.verify.rounding_backward import RoundingBackward

WINDOW = Mask(left=1, right=0, align="top_left")
SLOPED = {"score": ALIBI, **taking("parameter_slope")}

RIGHT = {
    "causal": {"mask": CAUSAL},
    "V is K": {"head_dim_qk": 24, "tensors": V_IS_K, "mask": WINDOW, "deterministic": True},
    "varlen": {"dtype": "fp16", "softcap": 30.0, **taking("sinks", *VARLEN, results=("row_max", "row_sum"))},
    "padded ALiBi": {"dtype": "fp16", "mask": CAUSAL, "score": ALIBI, **taking("parameter_slope", *PADDED)},
}
# Each of these runs on one kernel only.
SLOW = {
    "causal": ["huge_logits", "random_shapes", "scale_extreme", "large_offsets", "unaddressable_views"],
    "V is K": ["ragged", "few_queries", "grouped_heads", "views", "unseen_keys"],
    "varlen": ["many_strips", "many_tiles", "expanded_gradients"],
    "padded ALiBi": ["lengths", "few_key_tiles"],
}


def cases_of(name):
    others = {case for other, cases in SLOW.items() if other != name for case in cases}
    return set(cases_for(RoundingBackward(**RIGHT[name]).interface)) - others - {"large_extents"}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_backward_passes_every_case(name):
    backward, forward = RoundingBackward(**RIGHT[name]).kernels()
    outcomes = list(verify(backward, cases_of(name), forward=forward))
    assert [f"{outcome.case}: {miss}" for outcome in outcomes for miss in outcome.misses] == []
    assert all(outcome.checks for outcome in outcomes)


def test_every_case_is_passed_by_some_right_backward():
    """But for one that takes too long here, and whose steps are all those of others."""
    passed = {case for name in RIGHT for case in cases_of(name)} | masked_kernels.cases_run("backward")
    passed |= weighed_kernels.cases_run("backward")
    assert GRADIENT_CASES.keys() - passed == {"large_extents"}


@pytest.mark.parametrize("case", ["whole_tiles", "empty", "scale", "scale_extreme"])
def test_a_right_backward_passes_on_the_results_of_the_reference(case):
    assert run_case(RoundingBackward(**taking(*VARLEN)).kernel(), case).misses == ()


def test_the_forward_kernels_results_are_the_ones_used():
    class LseInBaseTwo(TorchAttention):
        def store(self, given, *results):
            super().store(given, *results)
            given["lse"] /= math.log(2)

    assert finds("d_v has relative error", "whole_tiles", RoundingBackward().kernel(), LseInBaseTwo().kernel())


class ForgetsTheScale(RoundingBackward):
    def scaled(self, tensor):
        return tensor


class SlightlyScaled(RoundingBackward):
    def scaled(self, tensor):
        return super().scaled(tensor) * 1.009


class DividesByTheScale(RoundingBackward):
    def scaled(self, tensor):
        return super().scaled(super().scaled(tensor)) / torch.tensor(self.scalars["scale"])


class OneWrongElement(RoundingBackward):
    def store(self, given, sums):
        sums["d_k"][-1, -1, -1, -1] += 0.025
        super().store(given, sums)


class SkipsTheLastRow(RoundingBackward):
    def store(self, given, sums):
        sums["d_q"][:, -1] = given["d_q"][:, -1]
        super().store(given, sums)


class WritesOnlyWhatIsSeen(RoundingBackward):
    def store(self, given, sums):
        super().store(given, sums | {"d_v": sums["d_v"].where(sums["d_v"] != 0, given["d_v"])})


class NearlyClears(RoundingBackward):
    def store(self, given, sums):
        super().store(given, sums | {"d_k": sums["d_k"] + 1e-6})


class DropsTheLseGradient(RoundingBackward):
    def delta(self, products, d_lse):
        return products


class NeedsTheLseGradient(RoundingBackward):
    def delta(self, products, d_lse):
        return products - (d_lse if isinstance(d_lse, torch.Tensor) else math.nan)


class RoughDelta(RoundingBackward):
    def delta(self, products, d_lse):
        return products * 1.02 - d_lse


class TakesOneHeadOfAGroup(RoundingBackward):
    def sum_group(self, groups):
        return groups[:, :, :, 0]


class LosesAPartOfALargeGroup(RoundingBackward):
    def sum_group(self, groups):
        return groups[:, :, :, : 36 if self.scalars["sm_count"] == 7 else None].sum(3)


class WritesPastTheEnd(RoundingBackward):
    victim = "d_v"

    def store(self, given, sums):
        super().store(given, sums)
        tensor = given[self.victim]
        tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel()).fill_(0)


class OverrunsItsScratch(WritesPastTheEnd):
    victim = "sums"


class ReadsItsScratch(RoundingBackward):
    def store(self, given, sums):
        super().store(given, sums | {"d_q": sums["d_q"] + 0 * given["sums"].sum()})


class SubtractsInfinity(RoundingBackward):
    def weights(self, logits, lse):
        return (logits - lse).exp()


class RoundsTheLse(RoundingBackward):
    def weights(self, logits, lse):
        return super().weights(logits, lse * (1 + 2**-23))


class OneKeyTooMany(RoundingBackward):
    """In one row, with a weight that no limit on the error would notice."""

    def weights(self, logits, lse):
        weights = super().weights(logits, lse)
        weights[..., -1, -1 - min(self.interface.mask.left + 1, weights.shape[3] - 1)] += 1e-6
        return weights


class LoadsUnseenKeys(RoundingBackward):
    def loaded(self, v, hidden):
        return v


class NeedsThreeCtas(RoundingBackward):
    def scaled(self, tensor):
        return super().scaled(tensor) * (self.scalars["sm_count"] != 1)


class WrongUnlessDeterministic(RoundingBackward):
    def scaled(self, tensor):
        return super().scaled(tensor) * self.scalars["deterministic"]


class Unrepeatable(RoundingBackward):
    def scaled(self, tensor):
        return super().scaled(tensor) * (1 + 1e-4 * len(self.launches))


class IgnoresTheCap(RoundingBackward):
    def logits(self, scores):
        return super().logits(scores)[0], 1, {}


class FlushesSubnormalWeights(RoundingBackward):
    def weights(self, logits, lse):
        weights = super().weights(logits, lse)
        return weights * (weights >= torch.finfo(torch.float32).smallest_normal)


class OffOnItsHeads(RoundingBackward):
    def store(self, given, sums):
        super().store(given, {name: t * 1.05 if t.dim() == 1 else t for name, t in sums.items()})


class TrustsLengths(RoundingBackward):
    def length(self, index):
        return int(self.given["seqlens_k"][index])


class StartsAtTheFirstToken(RoundingBackward):
    def span(self, name, index, tensor):
        span = super().span(name, index, tensor)
        return span if index else slice(0, span.stop)


@pytest.mark.parametrize(
    ("wrong", "case", "miss"),
    [
        (ForgetsTheScale(), "whole_tiles", "d_q has relative error"),
        (SlightlyScaled(), "whole_tiles", "d_k has relative error"),
        (DividesByTheScale(), "scale", "scale 0.0"),
        (OneWrongElement(), "whole_tiles", "d_k is off by up to"),
        (SkipsTheLastRow(), "whole_tiles", "d_q is NaN"),
        (WritesOnlyWhatIsSeen(**taking(*PADDED)), "garbage_past_the_end", "d_v is NaN"),
        (WritesOnlyWhatIsSeen(**taking(*VARLEN)), "wrong_offsets", "tokens of no sequence"),
        (NearlyClears(mask=WINDOW), "unseen_keys", "d_k is not 0 where"),
        (DropsTheLseGradient(), "through_the_lse", "1 x 1, heads 1/1, dO of 0, with d_lse: d_q has relative error"),
        (DropsTheLseGradient(), "whole_tiles", "with d_lse: d_q has relative error"),
        (NeedsTheLseGradient(), "whole_tiles", "d_q is NaN"),
        (RoughDelta(), "one_key", "d_q has relative error"),
        (TakesOneHeadOfAGroup(), "one_key", "heads 6/2: d_v has relative error"),
        (LosesAPartOfALargeGroup(), "few_key_tiles", "heads 64/1, ctas 7"),
        (WritesPastTheEnd(), "ragged", "outside the results"),
        (OverrunsItsScratch(), "ragged", "outside the results"),
        (ReadsItsScratch(), "whole_tiles", "d_q is NaN"),
        (SubtractsInfinity(mask=CAUSAL), "visible_keys", "2 x 1"),
        (RoundsTheLse(), "scale_extreme", "scale 1e+30"),
        (RoundsTheLse(dtype="fp16"), "huge_logits", "times 2^10"),
        (OneKeyTooMany(mask=Mask(left=40, right=0)), "visible_keys", "wrong keys"),
        (LoadsUnseenKeys(mask=WINDOW), "unseen_keys", "NaN or infinite"),
        (NeedsThreeCtas(), "few_ctas", "ctas 1"),
        (WrongUnlessDeterministic(), "whole_tiles", "relative error"),
        (Unrepeatable(), "repeatability", "different bits"),
        (IgnoresTheCap(softcap=30.0), "softcap", "d_q has relative error"),
        (OffOnItsHeads(**taking("sinks")), "sinks", "d_sinks has relative error"),
        (FlushesSubnormalWeights(**taking("sinks")), "sinks", "weights are subnormal"),
        (OffOnItsHeads(**SLOPED), "through_the_lse", "d_parameter_slope has relative error"),
        (TrustsLengths(**taking(*PADDED)), "wrong_lengths", "NaN"),
        (StartsAtTheFirstToken(**taking(*VARLEN)), "wrong_offsets", "between 10 and 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_case_catches_its_fault(wrong, case, miss):
    assert finds(miss, case, *wrong.kernels())


def test_scratch_that_grows_with_the_scores_is_a_miss():
    wrong = RoundingBackward()
    wrong.interface = wrong.interface.model_copy(update={"sizes": {"q_tiles": "batch * seq_q * seq_k // 512"}})
    assert finds("batch 1, 131072 tokens, heads 1/1", "scratch_size", wrong.kernel())


def test_many_strips_has_as_many_as_it_says():
    counts = []

    def count(inputs, **options):
        tiles = [[math.ceil(length / 128) for length in each] for each in (inputs.row_counts, inputs.key_counts)]
        strips, squares = sum(tiles[0]), sum(rows * keys for rows, keys in zip(*tiles, strict=True))
        counts.append(inputs.q.shape[2] * max(strips / 512, squares / 4096))

    trial = GradientTrial(RoundingBackward(head_dim_qk=8, head_dim_v=8, **taking(*VARLEN)).kernel())
    trial.emulated, trial.check = False, count
    GRADIENT_CASES["many_strips"].run(trial)
    assert len(counts) == 4 and min(counts) > 4


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize(("mask", "block"), list(itertools.product([Mask(), Mask(left=3, right=2)], [1, 300, 2**23])))
def test_the_reference_agrees_with_torch_at_any_block_size(mask, block, monkeypatch):
    monkeypatch.setattr(autograd, "BLOCK_ELEMENTS", block)
    torch.manual_seed(0)
    q, k, v, d_out = double(3, 9, 4, 8), double(3, 13, 2, 8), double(3, 13, 2, 5), double(3, 9, 4, 5)
    leaves = [tensor.transpose(1, 2).requires_grad_() for tensor in (q, k, v)]
    seen = ~TorchAttention(mask=mask).hidden(9, 13)
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, seen, scale=0.3, enable_gqa=True)
    wanted = [each.transpose(1, 2) for each in torch.autograd.grad(out, leaves, d_out.transpose(1, 2))]
    found = gradients(Inputs(q, k, v), Upstream(d_out), interface(mask=mask), 0.3)
    torch.testing.assert_close(list(found.values()), wanted)


def test_the_reference_gives_the_gradients_that_are_known_in_closed_form():
    q, k, v, d_out = double(4, 1, 1, 1, 64)
    ones = torch.ones_like(v)
    found = gradients(Inputs(q, k, v), Upstream(0 * d_out, ones[..., 0]), interface(), 1 / 8)
    torch.testing.assert_close(found, {"q": k / 8, "k": q / 8, "v": 0 * v})

    with_sink = Inputs(0 * q, k, ones, {"sinks": torch.zeros(1)})
    found = gradients(with_sink, Upstream(ones), interface(**taking("sinks")), 1 / 8)
    assert found["sinks"].tolist() == [-16] and torch.equal(found["v"], ones / 2)


def test_a_score_that_is_nan_under_the_mask_has_finite_gradients():
    logarithmic = interface(mask=CAUSAL, **SLOPED | {"score": "score * sqrt(slope * (1 + q_pos - k_pos))"})
    inputs = Inputs(*double(3, 1, 9, 1, 8), {"parameter_slope": torch.ones(1)})
    found = gradients(inputs, Upstream(double(1, 9, 1, 8)), logarithmic, 0.3)
    assert all(each.isfinite().all() and each.any() for each in found.values())


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 8e-3), (torch.float16, 2e-3)])
@pytest.mark.parametrize("mask", [Mask(), CAUSAL])
def test_thresholds(dtype, limit, mask):
    torch.manual_seed(0)
    q, k, v, d_out = torch.randn(4, 1, 200, 2, 16, dtype=dtype)
    expected, _ = expected_gradients(Inputs(q, k, v), Upstream(d_out), interface(mask=mask), 0.25)
    for name, gradient in expected.items():
        assert gradient.judge(name, gradient.values * (1 + 0.5 * limit))[1] is None
        assert gradient.judge(name, gradient.values * (1 + 0.99 * limit))[0] == pytest.approx(0.99 * limit, rel=1e-3)
        assert "relative error" in gradient.judge(name, gradient.values * (1 + 1.01 * limit))[1]
