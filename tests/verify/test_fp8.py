"""The verifier must pass right FP8 kernels, even with the tensor cores' truncation, and catch wrong ones."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fmhagen.bench import timing
from fmhagen.bench.workload import Workload
from fmhagen.cli import bench
from fmhagen.verify import verify
from fmhagen.verify.cases import fp8
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.judge import Expected
from tests.support.fake_masks import MaskedAttention
from tests.support.fake_weights import OffsetAttention
from tests.verify.masked_kernels import interface_of
from tests.verify.quick import finds

CACHE = "kv_dtype: e4m3"
THROUGHOUT = f"{CACHE}\nq_dtype: e4m3"
PAGED = "kv_dtype: e5m2\ndtype: fp16\nmask: causal\nbatch: varlen\ncache: paged\ndecode: true"
LATENT = f"{THROUGHOUT}\nhead_dim: {{qk: 48, v: 32}}\noperands: {{v: k}}\ncache: pooled\nsoftmax: {{sink: true}}"
FIXED = f"{THROUGHOUT}\nsoftmax: {{offset: 12}}"

OWN = {"known_scales", "head_scales", "odd_scales", "every_code", "long_sum", "long_mean"}
_VIEWS = {"views", "unaddressable_views", "garbage_past_the_end", "large_offsets", "wrong_tensors", "fenced"}
# The cases that each right kernel runs: those that are about FP8, and those others that treat it apart.
RIGHT = {
    CACHE: _VIEWS | {"huge_logits", "long_mean", "far_queries"},
    PAGED: OWN | {"largest_values", "huge_logits", "wrong_pages", "wrong_offsets", "batch_independence", "empty"},
    LATENT: OWN | {"growing_maximum", "negative_logits", "huge_logits", "scale", "sinks", "nan_key", "views"},
    f"{THROUGHOUT}\ndtype: fp16\nmask: {{tensor: bool}}": {
        "largest_values",
        "most_positions",
        "scratch_size",
        "fenced",
    },
    FIXED: {"visible_keys", "far_logits", "any_scale", "beyond_the_maximum", "odd_scales"},
}


def truncated_product(a, b):
    """As Hopper's FP8 MMA: it adds 32 products at a time, and keeps 13 bits below the largest term's first."""

    def cut(terms):
        step = 2.0 ** (terms.abs().amax(-2, keepdim=True).clamp(min=1e-30).log2().floor() - 13)
        return (terms / step).trunc() * step

    total = a.new_zeros((*a.shape[:-1], 1, b.shape[-1]))
    for rows, columns in zip(a.split(32, -1), b.split(32, -2), strict=True):
        total = cut(cut(torch.cat([total, rows[..., None] * columns[..., None, :, :]], -2)).sum(-2, keepdim=True))
    return total[..., 0, :]


class Truncation:
    def products(self, q, k):
        return truncated_product(q, k.mT) if self.interface.q_dtype else super().products(q, k)


class Right(Truncation, MaskedAttention):
    pass


class RightWithOffset(Truncation, OffsetAttention):
    pass


def kernel_of(lines, kind=Right):
    return kind(**interface_of(lines).model_dump()).kernel()


class OpsOnFp8(TorchDispatchMode):
    """Notes those that are no views."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if not op.is_view and any(each.is_floating_point() and each.itemsize == 1 for each in tensors):
            self.names.add(op.overloadpacket.__name__)
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize("lines", RIGHT, ids=range(len(RIGHT)))
def test_a_right_kernel_passes_and_fp8_tensors_are_only_copied(lines, monkeypatch):
    """Torch has different operations on FP8 on each device, and in each release."""
    monkeypatch.setattr(fp8, "LONG", 2**13)
    with OpsOnFp8() as ops:
        outcomes = list(verify(kernel_of(lines, RightWithOffset if lines == FIXED else Right), RIGHT[lines]))
    assert [f"{outcome.case}: {miss}" for outcome in outcomes for miss in outcome.misses] == []
    assert {outcome.case for outcome in outcomes if outcome.checks} == RIGHT[lines]
    assert ops.names <= {"_to_copy", "copy_", "clone", "constant_pad_nd", "_unsafe_view"}


class WeightsInFp8(Right):
    def weighted_sum(self, weights, v):
        return super().weighted_sum((256 * weights).to(torch.float8_e4m3fn).float() / 256, v)


class WeightsOfThreeBits(Right):
    def weighted_sum(self, weights, v):
        return super().weighted_sum(weights.view(torch.int32).bitwise_and(-(2**21)).view(torch.float32), v)


def test_weights_may_be_fp8_only_if_q_is():
    assert not finds("out", "whole_tiles", kernel_of(THROUGHOUT, WeightsInFp8))
    assert finds("relative error", "whole_tiles", kernel_of(CACHE, WeightsInFp8))


def test_the_lse_has_room_for_truncation_only_where_it_can_happen():
    def room(lines, prepare=lambda inputs: inputs):
        trial = ForwardTrial(kernel_of(f"{lines}\nhead_dim: 128"))
        inputs = prepare(trial.inputs(9, 70).without("q_scale", "k_scale"))
        expected = Expected.of(inputs, trial.interface)
        return [not any(expected.misses(expected.out, expected.lse + error)) for error in (9e-4, 1e-2, 3e-2)]

    assert room(THROUGHOUT) == [True, True, False]
    assert room(THROUGHOUT, fp8.exact) == room(CACHE) == [True, False, False]


def ignoring(name):
    class IgnoresAScale(Right):
        def scale_of(self, operand, heads):
            return 1 if operand == name else super().scale_of(operand, heads)

    return IgnoresAScale


class ScalesOfOtherHeads(Right):
    def scale_of(self, operand, heads):
        scales = self.given[f"{operand}_scale"]
        return 1 if scales.is_meta else scales.repeat(heads // len(scales)).view(-1, 1, 1)


class OneQScaleForAGroup(Right):
    def scale_of(self, operand, heads):
        scales, group = super().scale_of(operand, heads), heads // self.given["k"].shape[2]
        return scales[::group].repeat_interleave(group, 0) if torch.is_tensor(scales) else scales


class TakesScalesAsPositive(Right):
    def scale_of(self, operand, heads):
        return abs(super().scale_of(operand, heads))


class FlushesSubnormals(Right):
    def widened(self, tensor):
        return super().widened(tensor.float() * (tensor.float().abs() >= torch.finfo(tensor.dtype).smallest_normal))


class NanIs480(Right):
    """As a conversion by shifting has it."""

    def widened(self, tensor):
        return super().widened(tensor).nan_to_num(480)


class QInFp16(Right):
    def products(self, q, k):
        return super().products(q.half().to(q.dtype), k)


class TruncatesTheSum(Right):
    def weighted_sum(self, weights, v):
        return truncated_product(weights, v) * self.scale_of("v", v.shape[1])


@pytest.mark.parametrize(
    ("kind", "lines", "case", "words"),
    [
        (ignoring("k"), CACHE, "known_scales", "relative error"),
        (ignoring("v"), THROUGHOUT, "known_scales", "relative error"),
        (ignoring("q"), THROUGHOUT, "head_scales", "relative error"),
        (ignoring("k"), THROUGHOUT, "whole_tiles", "relative error"),
        (ScalesOfOtherHeads, THROUGHOUT, "head_scales", "relative error"),
        (OneQScaleForAGroup, THROUGHOUT, "head_scales", "relative error"),
        (TakesScalesAsPositive, CACHE, "odd_scales", "relative error"),
        (FlushesSubnormals, PAGED, "every_code", "relative error"),
        (FlushesSubnormals, THROUGHOUT, "every_code", "relative error"),
        (NanIs480, CACHE, "every_code", "0xff in v"),
        (QInFp16, CACHE, "far_queries", "relative error"),
        (TruncatesTheSum, THROUGHOUT, "long_sum", "relative error"),
        (TruncatesTheSum, THROUGHOUT, "long_mean", "relative error"),
        (WeightsOfThreeBits, THROUGHOUT, "whole_tiles", "relative error"),
    ],
)
def test_a_wrong_kernel_is_caught(kind, lines, case, words):
    assert finds(words, case, kernel_of(lines, kind))


def test_the_reference_gives_the_results_that_are_known(monkeypatch):
    trial, found = ForwardTrial(kernel_of(CACHE)), []
    monkeypatch.setattr(
        trial, "judge", lambda inputs, _, label, scale: found.append(Expected.of(inputs, trial.interface, scale).out)
    )
    fp8.known_scales(trial)
    fp8.long_sum(trial)
    for out, wanted in zip(found, [0.5 / (1 + 1 / math.e)] * 2 + [1.125], strict=True):
        torch.testing.assert_close(out, torch.full_like(out, wanted))


@pytest.mark.parametrize("lines", [THROUGHOUT, PAGED])
def test_bench_checks_with_scales_and_says_that_torch_has_no_fp8(lines, monkeypatch, capsys):
    monkeypatch.setattr(timing, "compare", lambda contenders, method: dict.fromkeys(contenders, 1e-7))
    workload = Workload(interface_of(lines), 100, 3, 4, 2)
    assert workload.cache_bytes == 3 * 100 * 2 * (16 + 16)
    assert bench._report(kernel_of(lines), workload) and capsys.readouterr().out.count("no FP8") == 3
    assert not bench._report(kernel_of(lines, ignoring("v")), workload)
