"""The verifier must pass attention that is right, and each case must catch the fault that it is there for."""

import contextlib
import math

import pytest
import torch

from fmhagen.cli import main
from fmhagen.emulate import Schedule, schedule
from fmhagen.runtime import loader
from fmhagen.runtime.call import tensors
from fmhagen.runtime.interface import Mask
from fmhagen.verify import reference, run_case, verify
from fmhagen.verify.cases import CASES, cases_for
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.judge import Expected
from tests.support.fakes import (
    ALIBI,
    CAUSAL,
    NO_LSE,
    PADDED,
    PAGED,
    PARTIAL,
    TOY,
    V_IS_K,
    VARLEN,
    TorchAttention,
    interface,
    taking,
)
from tests.verify import masked_kernels, test_calls, test_fp8, weighed_kernels
from tests.verify.quick import finds

WINDOW = Mask(left=1, right=0, align="top_left")


RIGHT = {
    "causal": {"mask": CAUSAL},
    "V is K": {"head_dim_qk": 24, "tensors": V_IS_K},
    "window, no LSE": {"mask": WINDOW, "tensors": NO_LSE},
    "varlen partial": {"dtype": "fp16", **taking("sinks", *VARLEN, results=("row_max", "row_sum"))},
    "padded ALiBi": {"dtype": "fp16", "mask": CAUSAL, "score": ALIBI, "planned": True}
    | taking("parameter_slope", *PADDED),
    "paged decode": {"mask": CAUSAL, "softcap": 30.0, **taking("sinks", "cu_seqlens_q", *PAGED, decode=True)},
}


# Each of these runs on one kernel only.
SLOW = {
    "large_extents": "V is K",
    "random_shapes": "causal",
    "grouped_heads": "causal",
    "ragged": "padded ALiBi",
    "lengths": "varlen partial",
    "few_queries": "paged decode",
}


def cases_of(name):
    return {case for case in cases_for(interface(**RIGHT[name])) if SLOW.get(case, name) == name}


@pytest.mark.parametrize("name", RIGHT)
def test_right_attention_passes_every_case(name):
    outcomes = list(verify(TorchAttention(**RIGHT[name]).kernel(), cases_of(name)))
    assert [f"{outcome.case}: {miss}" for outcome in outcomes for miss in outcome.misses] == []
    assert all(outcome.checks for outcome in outcomes)


def test_a_one_hot_v_may_be_wider_than_k():
    assert run_case(TorchAttention(head_dim_qk=8).kernel(), "visible_keys").misses == ()


def test_every_case_is_passed_by_some_right_attention():
    others = masked_kernels.cases_run("forward") | weighed_kernels.cases_run("forward")
    others = others.union(*test_fp8.RIGHT.values())
    assert {case for name in RIGHT for case in cases_of(name)} | others | set(test_calls.RIGHT) == set(CASES)


class SlightlyScaled(TorchAttention):
    def normalize(self, out, row_sum):
        return super().normalize(out, row_sum) * 1.007


class OneWrongElement(TorchAttention):
    def normalize(self, out, row_sum):
        out = super().normalize(out, row_sum)
        out[-1, -1, -1, -1] += 0.02
        return out


class LseInBaseTwo(TorchAttention):
    def store(self, given, *results):
        super().store(given, *results)
        given["lse"] /= math.log(2)


class SkipsTheLastRow(TorchAttention):
    def store(self, given, *results):
        before = given["out"][:, -1].clone()
        super().store(given, *results)
        given["out"][:, -1] = before


class WritesPastTheEnd(TorchAttention):
    victim = "out"

    def store(self, given, *results):
        super().store(given, *results)
        tensor = given[self.victim]
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        tensor.as_strided((1,), (1,), tensor.storage_offset() + last + 1).fill_(math.nan)


class WritesPastTheLse(WritesPastTheEnd):
    victim = "lse"


class DividesByZero(TorchAttention):
    def normalize(self, out, row_sum):
        return out / row_sum.unsqueeze(3)


class TopLeft(TorchAttention):
    def hidden(self, seq_q, seq_k):
        return ~torch.ones(seq_q, seq_k, dtype=torch.bool).tril()


class OneKeyTooMany(TorchAttention):
    def hidden(self, seq_q, seq_k):
        return super().hidden(seq_q, seq_k + 1)[:, :-1]


class StartsFromAFiniteMaximum(TorchAttention):
    def maximum(self, scores):
        return scores.amax(3).clamp(min=-1000)


class NeverRescales(TorchAttention):
    def maximum(self, scores):
        return scores[..., : self.interface.tile_kv].amax(3)


class MasksBeforeScaling(TorchAttention):
    def scores(self, products, hidden, scale):
        return products.masked_fill(hidden, -math.inf) * scale


class RoundsTheMaximum(TorchAttention):
    def maximum(self, scores):
        return scores.amax(3) * (1 + 2**-23)


class OverflowsFp16(TorchAttention):
    def in_range(self, out):
        return out * 1.0003


class HidesInfinity(TorchAttention):
    def in_range(self, out):
        return out.nan_to_num().clamp(-65504, 65504)


class DropsNan(TorchAttention):
    def cap(self, scores):
        return super().cap(scores).nan_to_num(self.interface.softcap)


class SharesAMaximumInAWarp(TorchAttention):
    def maximum(self, scores):
        own = scores.amax(3)
        return torch.cat([rows.amax(2, keepdim=True).minimum(rows + 4) for rows in own.split(16, 2)], 2)


class LoadsUnseenKeys(TorchAttention):
    def loaded(self, v, hidden):
        return v


class InterleavesHeads(TorchAttention):
    def spread_heads(self, tensor, heads):
        return tensor.repeat(1, 1, heads // tensor.shape[2], 1)


class ReadsPastTheEnd(TorchAttention):
    def spread_heads(self, tensor, heads):
        beyond = tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.shape[1] * tensor.stride(1))
        return super().spread_heads(tensor + 0 * beyond, heads)


class WrapsOffsetsAt31Bits(TorchAttention):
    def spread_heads(self, tensor, heads):
        return super().spread_heads(tensor.as_strided(tensor.shape, [s % 2**31 for s in tensor.stride()]), heads)


class OneTilePerCta(TorchAttention):
    def normalize(self, out, row_sum):
        out[:, :, self.sm_count * self.interface.tile_q :] = 0
        return super().normalize(out, row_sum)


class Unrepeatable(TorchAttention):
    def normalize(self, out, row_sum):
        return super().normalize(out, row_sum) * (1 + 1e-4 * len(self.launches))


class MaximumInBaseTwo(TorchAttention):
    def store(self, given, out, row_max, row_sum):
        super().store(given, out, row_max / math.log(2), row_sum)


class ScalesTheSink(TorchAttention):
    def sinks(self):
        return super().sinks() / 4


class RoughTanh(TorchAttention):
    def cap(self, scores):
        return super().cap(scores) * (1 - 2**-11)


class CountsRowsFromZero(TorchAttention):
    def bias(self, heads, seq_q, seq_k):
        return super().bias(heads, max(seq_q, seq_k), max(seq_q, seq_k))[:, :seq_q, :seq_k]


class ReadsWholePages(TorchAttention):
    def keys(self, cache, index):
        return super().keys(cache, index) + 0 * self.gather(cache, self.given["page_table"][index]).sum()


class ClampsPageNumbers(TorchAttention):
    def gather(self, cache, pages):
        return super().gather(cache, pages.clamp(0, len(cache) - 1))


class TrustsLengths(TorchAttention):
    def length(self, index):
        return int(self.given["seqlens_k"][index])


class TrustsOffsets(TorchAttention):
    def span(self, name, index, tensor):
        return slice(*self.given[name][index : index + 2].tolist())


class SharesTheFirstLength(TorchAttention):
    def length(self, index):
        return super().length(0)


class DependsOnTheBatch(TorchAttention):
    def normalize(self, out, row_sum):
        return super().normalize(out, row_sum) * (1 + 1e-3 * len(self.given["q"]))


class OverrunsAWorkspace(WritesPastTheEnd):
    victim = "splits"


class CombinesWrongly(TorchAttention):
    def normalize(self, out, row_sum):
        return super().normalize(out, row_sum) * (1 if self.given["splits"].is_meta else 1.1)


class Crashes(TorchAttention):
    def store(self, *results):
        raise RuntimeError("warp 3 is stuck")


@pytest.mark.parametrize(
    ("wrong", "case", "miss"),
    [
        (SlightlyScaled(), "whole_tiles", "relative error"),
        (OneWrongElement(), "whole_tiles", "off by up to"),
        (LseInBaseTwo(), "whole_tiles", "lse is"),
        (SkipsTheLastRow(), "whole_tiles", "NaN"),
        (WritesPastTheEnd(), "ragged", "outside the results"),
        (WritesPastTheLse(), "ragged", "outside the results"),
        (DividesByZero(mask=CAUSAL), "visible_keys", "2 x 1"),
        (TopLeft(mask=CAUSAL), "visible_keys", "1 x 2, heads 1/1: rows saw the wrong keys"),
        (OneKeyTooMany(mask=CAUSAL, tensors=NO_LSE), "visible_keys", "wrong keys"),
        (StartsFromAFiniteMaximum(), "negative_logits", "relative error"),
        (NeverRescales(), "growing_maximum", "steps of 100"),
        (MasksBeforeScaling(mask=CAUSAL), "scale", "scale 0.0"),
        (RoundsTheMaximum(), "scale_extreme", "scale 1e+30"),
        (RoundsTheMaximum(), "huge_logits", "times 2^16"),
        (OverflowsFp16(dtype="fp16"), "largest_values", "infinite at"),
        (HidesInfinity(dtype="fp16"), "largest_values", "gave a finite output"),
        (DropsNan(softcap=30.0), "nan_key", "NaN key"),
        (SharesAMaximumInAWarp(mask=CAUSAL), "later_tokens", "changed the bits"),
        (LoadsUnseenKeys(mask=Mask(left=99, right=0), **taking(*PAGED)), "unseen_keys", "NaN or infinite"),
        (LoadsUnseenKeys(mask=WINDOW), "unseen_keys", "NaN or infinite"),
        (InterleavesHeads(), "grouped_heads", "heads 9/3"),
        (CombinesWrongly(**taking(decode=True)), "views", "num_splits 2: out has relative error"),
        (ReadsPastTheEnd(), "garbage_past_the_end", "NaN"),
        (WrapsOffsetsAt31Bits(), "large_offsets", "large stride in dimension 0"),
        (OneTilePerCta(), "many_tiles", "ctas 2"),
        (Unrepeatable(), "repeatability", "different bits"),
        (MaximumInBaseTwo(tensors=PARTIAL), "split_keys", "relative error"),
        (ScalesTheSink(**taking("sinks")), "sinks", "lse is"),
        (RoughTanh(softcap=30.0), "softcap", "lse is"),
        (CountsRowsFromZero(score=ALIBI, **taking("parameter_slope")), "ragged", "1 x 777"),
        (ReadsWholePages(**taking(*PAGED)), "garbage_past_the_end", "NaN"),
        (ClampsPageNumbers(**taking(*PAGED)), "wrong_pages", "relative error"),
        (TrustsLengths(**taking(*PADDED)), "wrong_lengths", "NaN"),
        (TrustsOffsets(**taking(*VARLEN)), "wrong_offsets", "[-7, 100, 301]"),
        (SharesTheFirstLength(**taking(*PADDED)), "lengths", "[0, 200, 130, 0]"),
        (DependsOnTheBatch(**taking(decode=True)), "batch_independence", "other bits alone"),
        (OverrunsAWorkspace(**taking(decode=True)), "split_counts", "outside the results"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_case_catches_its_fault(wrong, case, miss):
    assert finds(miss, case, wrong.kernel())


def test_an_error_is_a_miss_and_the_other_cases_run():
    first, second = verify(Crashes().kernel(), ["whole_tiles", "wrong_tensors"])
    assert "warp 3 is stuck" in first.misses[0] and second.misses == ()


def test_a_needless_copy_is_a_miss(monkeypatch):
    in_place = tensors.in_place
    monkeypatch.setattr(tensors, "in_place", lambda t, arg: None if arg.role == "input" else in_place(t, arg))
    assert "was copied" in "".join(run_case(TorchAttention().kernel(), "views").misses)


def test_a_missing_check_is_a_miss(monkeypatch):
    class TakesAnyOut(TorchAttention):
        def launch(self, *arguments):
            with contextlib.suppress(AssertionError):  # the model's own refusal of what TMA cannot address
                super().launch(*arguments)

    monkeypatch.setattr(tensors, "writable_layout", lambda name, out, argument: tensors.layout_of(out, argument))
    assert "was accepted" in run_case(TakesAnyOut().kernel(), "unaddressable_views").misses[0]


def test_a_fault_under_one_schedule_is_laid_to_it():
    class Races(TorchAttention):
        def normalize(self, out, row_sum):
            return super().normalize(out, row_sum) + schedule.current.get().late_mma

    outcomes = verify(Races().kernel(), ["whole_tiles"], [Schedule("late", late_mma=True), Schedule("held")])
    verdicts = [(outcome.case, not outcome.misses) for outcome in outcomes]
    assert verdicts == [("whole_tiles", True), ("whole_tiles, late", False), ("whole_tiles, held", True)]


@pytest.mark.parametrize("mask", [Mask(), CAUSAL, Mask(left=3, right=2), Mask(left=0, right=0, align="top_left")])
@pytest.mark.parametrize("block", [1, 300, 2**25])
def test_reference_agrees_with_torch_at_any_block_size(mask, block, monkeypatch):
    monkeypatch.setattr(reference, "BLOCK_ELEMENTS", block)
    torch.manual_seed(0)
    q, k, v = (torch.randn(3, *shape, dtype=torch.float64) for shape in [(9, 4, 8), (13, 2, 8), (13, 2, 5)])
    seen = ~TorchAttention(mask=mask).hidden(9, 13)
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, seen, scale=0.3, enable_gqa=True)
    scores = 0.3 * heads_first[0] @ heads_first[1].repeat_interleave(2, dim=1).mT
    lse = scores.masked_fill(~seen, -math.inf).logsumexp(3)
    torch.testing.assert_close(
        reference.attention(Inputs(q, k, v), interface(mask=mask), 0.3), (out.transpose(1, 2), lse)
    )


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 5e-3), (torch.float16, 1e-3)])
def test_thresholds(dtype, limit):
    torch.manual_seed(0)
    expected = Expected.of(Inputs(*torch.randn(3, 1, 200, 2, 16, dtype=dtype)), interface())
    assert list(expected.misses(expected.out * (1 + 0.95 * limit), expected.lse + 0.95e-3)) == []
    assert len(list(expected.misses(expected.out * (1 + 1.05 * limit), expected.lse + 1.05e-3))) == 2


@pytest.mark.parametrize(
    ("attention", "cases", "status", "last_line"),
    [
        (TorchAttention(), ["whole_tiles", "empty"], 0, "1 of 1 kernels passed"),
        (SlightlyScaled(), ["whole_tiles", "empty"], 1, "0 of 1 kernels passed; failed: toy"),
        (TorchAttention(), ["split_keys"], 1, "0 of 1 kernels passed; failed: toy"),
    ],
)
def test_command_fails_unless_cases_ran_and_passed(attention, cases, status, last_line, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(loader, "load_target", lambda target, bundle: attention.kernel())
    (module := tmp_path / TOY.name).write_text(TOY.read_text())  # a failure is recorded beside the module
    assert main(["verify", str(module), *(f"--case={case}" for case in cases)]) == status
    assert capsys.readouterr().out.splitlines()[-1] == last_line


def test_unknown_case_is_wrong_usage(capsys):
    assert main(["verify", str(TOY), "--case", "raged"]) == 2
    assert "ragged" in capsys.readouterr().err
