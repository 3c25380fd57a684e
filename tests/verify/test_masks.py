"""The verifier must pass right kernels with a condition, an attn_mask or indices, and catch wrong ones."""

import itertools
import math
import re

import pytest
import torch
from torch.nn.functional import pad

from fmhagen.bench.workload import Workload, backward_of, ours, torch_backends
from fmhagen.codegen.families import make_program
from fmhagen.codegen.spec import conditions
from fmhagen.codegen.spec.schema import Spec
from fmhagen.verify import verify
from fmhagen.verify.cases import cases_for
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.reference import Sight
from tests.support import sweep
from tests.support.fakes import TorchAttention
from tests.verify.masked_kernels import BIAS, CHOSEN, DOCUMENTS, PAGED, RIGHT, Backward, Forward, interface_of
from tests.verify.quick import finds
from tools.random_specs import backward_specs, masked_specs

BOOL = "mask: {tensor: bool}"
CPU = torch.device("cpu")


@pytest.mark.parametrize(("lines", "direction"), RIGHT, ids=range(len(RIGHT)))
def test_a_right_kernel_passes(lines, direction):
    kernel, forward = Backward(lines).kernels() if direction == "backward" else (Forward(lines).kernel(), None)
    outcomes = list(verify(kernel, RIGHT[lines, direction], forward=forward))
    assert [f"{outcome.case}: {miss}" for outcome in outcomes for miss in outcome.misses] == []
    assert {outcome.case for outcome in outcomes if outcome.checks} == RIGHT[lines, direction]


class ReadsOneHeadOfTheMask(Forward):
    def own(self, tensor, bounds=None):
        return super().own(tensor[:, :1], bounds)


class FullBlocksPassTheEnd(Forward):
    def attend(self, results, q, k, v, scale):
        if self.given["attn_mask"].all():
            self.given["attn_mask"] = pad(self.given["attn_mask"], (0, 1), value=True)
            k, v = (pad(tensor, (0, 0, 0, 0, 0, 1)) for tensor in (k, v))
        super().attend(results, q, k, v, scale)


class LeastBiasIsSeen(Forward):
    def hidden(self, seq_q, seq_k):
        return self.own(self.given["attn_mask"])[..., :seq_k].isneginf()


class BiasOnlyHides(Forward):
    def biased(self, logits):
        return logits


class VisitsEveryTile(Forward):
    def visited(self, tiles):
        return torch.ones_like(tiles)


class AssumesPackedRows(Forward):
    def own(self, tensor, bounds=None):
        return super().own(tensor.as_strided(tensor.shape, tensor.contiguous().stride()), bounds)


class RemembersTheLabels(Forward):
    def run(self, given, scale):
        self.first = getattr(self, "first", given["label_doc"].clone())
        given["label_doc"] = self.first
        super().run(given, scale)


class ComparesLabelsAsFloats(Forward):
    def run(self, given, scale):
        given["label_doc"] = given["label_doc"].float()
        super().run(given, scale)


class MissesALoneKey(Forward):
    def condition(self, seq_q, seq_k):
        holds = super().condition(seq_q, seq_k)
        lone = pad(~holds[..., 1:-1] & holds[..., 2:] & holds[..., :-2], (1, 1))
        return holds | lone


class ListsFewTiles(Forward):
    def condition(self, seq_q, seq_k):
        return super().condition(seq_q, seq_k) & (torch.arange(seq_k) < 32 * self.interface.tile_kv)


class CountsAKeyOnce(Forward):
    def counts(self, seq_k):
        return 1


class ClampsIndices(Forward):
    def run(self, given, scale):
        given["indices"] = given["indices"].where(given["indices"] >= -1, 0)
        super().run(given, scale)


class LoadsKeyZeroForNone(Forward):
    def loaded(self, v, hidden):
        return torch.cat([v[:, :, :1], super().loaded(v, hidden)[:, :, 1:]], dim=2)


class DropsTheLastIndices(Forward):
    def run(self, given, scale):
        given["indices"] = given["indices"][..., : max(64, given["indices"].shape[2] // 64 * 64)]
        super().run(given, scale)


class LeavesHiddenScoresUnwritten(Backward):
    def store(self, given, sums):
        super().store(given, sums)
        given["d_attn_mask"].masked_fill_(given["attn_mask"].isneginf(), math.nan)


class ScalesTheBiasGradient(Backward):
    def store(self, given, sums):
        super().store(given, sums | {"d_attn_mask": sums["d_attn_mask"] * 1.01})


class SwapsTheBiasGradientsHeads(Backward):
    def store(self, given, sums):
        shared = given["attn_mask"].shape[1] == 1
        super().store(given, sums | {"d_attn_mask": sums["d_attn_mask"].flip(1)} if shared else sums)


class GivesAHiddenKeyAGradient(Backward):
    def store(self, given, sums):
        super().store(given, sums | {"d_v": sums["d_v"] + 1e-6})


class ScattersAKeyOnce(Backward):
    def counts(self, seq_k):
        return 1


class BackwardListsFewTiles(Backward):
    def condition(self, seq_q, seq_k):
        return super().condition(seq_q, seq_k) & (torch.arange(seq_k) < 32 * self.interface.tile_kv)


@pytest.mark.parametrize(
    ("broken", "lines", "case", "words"),
    [
        (ReadsOneHeadOfTheMask, BOOL, "mask_broadcasts", "relative error"),
        (FullBlocksPassTheEnd, BOOL, "full_blocks", "lse is"),
        (LeastBiasIsSeen, "mask: {tensor: bf16}", "dead_rows", "hidden by -3.39e+38"),
        (BiasOnlyHides, BIAS, "dense_bias", "relative error"),
        (VisitsEveryTile, BOOL, "skipped_tiles", "NaN or infinite"),
        (VisitsEveryTile, DOCUMENTS, "skipped_tiles", "NaN or infinite"),
        (AssumesPackedRows, BOOL, "mask_views", "relative error"),
        (RemembersTheLabels, DOCUMENTS, "changed_masks", "written in place"),
        (ComparesLabelsAsFloats, DOCUMENTS, "extreme_labels", "relative error"),
        (MissesALoneKey, DOCUMENTS, "label_edges", "lone keys"),
        (ListsFewTiles, DOCUMENTS, "long_condition", "relative error"),
        (CountsAKeyOnce, CHOSEN, "repeated_indices", "relative error"),
        (ClampsIndices, CHOSEN, "wrong_indices", "out "),
        (LoadsKeyZeroForNone, CHOSEN, "wrong_indices", "NaN or infinite"),
        (DropsTheLastIndices, CHOSEN, "chosen_counts", "65)"),
        (LeavesHiddenScoresUnwritten, BIAS, "whole_tiles", "d_attn_mask is NaN"),
        (ScalesTheBiasGradient, BIAS, "whole_tiles", "d_attn_mask has relative error"),
        (SwapsTheBiasGradientsHeads, BIAS, "mask_broadcasts", "d_attn_mask has relative error"),
        (GivesAHiddenKeyAGradient, BOOL, "dead_rows", "d_v is not 0"),
        (ScattersAKeyOnce, CHOSEN, "repeated_indices", "d_k has relative error"),
        (BackwardListsFewTiles, DOCUMENTS, "long_condition", "d_v has relative error"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_kernel_is_caught(broken, lines, case, words):
    kernels = broken(lines).kernels() if issubclass(broken, Backward) else [broken(lines).kernel()]
    assert finds(words, case, *kernels)


def test_keys_are_not_cut_under_a_condition():
    partial = "\nsoftmax: {normalize: false}"
    assert "split_keys" in cases_for(interface_of(BOOL + partial))
    assert "split_keys" not in cases_for(interface_of("mask: {where: k_pos > 3}" + partial))


@pytest.mark.parametrize("mask", [{"tensor": "bool"}, {"tensor": "fp32"}, *sweep.CONDITIONS.values()])
def test_default_inputs_have_tiles_of_every_kind(mask):
    interface = interface_of(f"mask: {mask}")
    inputs = Inputs.random(interface, torch.Generator().manual_seed(0), [640] * 2, [640] * 2, (2, 2))
    seen = Sight(inputs, interface).pairs()
    shares = seen.float().unflatten(2, (-1, 32)).unflatten(4, (-1, 32)).mean((3, 5))
    assert all(kind.float().mean() > 0.02 for kind in (shares == 0, shares == 1, (shares > 0) & (shares < 1)))
    assert seen.float().mean() > 0.1
    if "tensor" in mask:
        assert not seen.any(3).all() and not seen.any(2).all()


def test_the_sweep_has_each_kind_of_mask_on_each_family():
    met = set()
    for values in map(sweep.mask_spec, range(len(sweep.MASKED))):
        for direction in ("forward", "backward")[: 1 + ("backward" in values)]:
            family = type(make_program(Spec.model_validate(values), direction).main).__name__
            met |= {(family, kind) for kind in ("where", "tensor", "indices") if kind in values["mask"]}
    forward = ("Sm90Plan", "Sm90WidePlan", "Sm100Plan")
    assert met == {
        *itertools.product((*forward, "FusedPlan", "StoredPlan"), ("where", "tensor")),
        *itertools.product((*forward, "ScatterPlan", "Sm100ScatterPlan"), ["indices"]),
    }
    words = set(re.findall(r"\w+|[^\w\s()\[\],]+", " ".join(each["where"] for each in sweep.CONDITIONS.values())))
    assert words >= {*conditions.VARIABLES, *conditions.FUNCTIONS, *conditions.COMPARISONS, "//", "%", "not"}


def test_random_specs_have_each_kind_of_mask():
    for specs in (masked_specs("sm_100a"), backward_specs("sm_90a", masks=True)):
        assert {key for values in itertools.islice(specs, 12) for key in values["mask"]} >= {
            "where",
            "tensor",
            "indices",
        }


@pytest.mark.parametrize("lines", [DOCUMENTS, BIAS, CHOSEN, "mask: {where: k_pos % 4 == head}"], ids=range(4))
def test_a_workload_counts_and_checks_what_is_seen(lines):
    backward, forward = Backward(lines).kernels()
    workload = Workload(forward.interface, 90, 2, 4, 2)
    inputs = workload.inputs(CPU)
    seen = Sight(inputs, forward.interface).pairs().expand(-1, 4, -1, -1)
    assert workload.work(inputs) == 4 * 16 * (2 * 4 * 90 * 90 if "indices" in lines else int(seen.sum()))
    assert workload.checker(inputs)(ours(forward, inputs)) == [] and not torch_backends(forward.interface, inputs)
    assert workload.checker(inputs)(lambda: TorchAttention(dtype=forward.interface.dtype).kernel()(*inputs))

    workload = Workload(backward.interface, 90, 2, 4, 2)
    given = workload.backward_inputs(inputs := workload.inputs(CPU))
    assert workload.backward_checker(inputs, given)(backward_of(backward, given)) == []


def test_a_decode_workload_counts_the_keys_that_are_read():
    workload = Workload(interface_of("mask: {where: k_pos % 10 == head}\ndecode: true"), 90, 3, 4, 2)
    assert workload.work(workload.inputs(CPU)) == 3 * 2 * 18 * (2 * 16 * 2)
    assert Workload(interface_of(PAGED), 90, 3, 4, 2).inputs(CPU).q.shape[1] == 1
