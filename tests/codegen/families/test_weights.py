"""Kernels with a sigmoid, a ReLU or a fixed maximum."""

import ast
import itertools

import pytest
import yaml

from fmhagen.codegen.check import plan_document
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.report.estimate import estimate
from fmhagen.codegen.report.explain import describe
from fmhagen.codegen.spec.document import parse_document
from fmhagen.tune.candidates import candidates
from tests.support import sweep

OF_A_MAXIMUM = {
    "thread_peaks",
    "row_peak",
    "raise_maximum",
    "multiply_rows",
    "rescale_o",
    "absorb",
    "RESCALE_THRESHOLD",
}
OF_A_SUM = {"row_sum", "sFactor", "sFactors", "mLSE", "mdLSE", "lse", "delta", "quad_dot", "merge_splits"}


def program_of(text, direction="forward"):
    return plan_document(parse_document(text, "spec.yaml"), direction)


def hopper(softmax, direction="forward"):
    return program_of(f"arch: sm_90a\ndtype: bf16\nhead_dim: 64\nbackward: true\nsoftmax: {{{softmax}}}", direction)


def swept():
    for text in sweep.weight_specs().values():
        yield from (program_of(text, direction) for direction in ("forward", "backward")[: 1 + ("backward" in text)])


def names_in(program):
    nodes = list(ast.walk(ast.parse(render(program))))
    return {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}


def test_the_sweep_has_each_function_on_each_family():
    families = ("sm90", "sm90_wide", "sm100", "sm90_fused", "sm90_stored")
    wanted = {(function, family) for function in ("exp", "sigmoid", "relu") for family in families}
    assert wanted - {(each.attention.function, each.family) for each in swept()} == {("exp", "sm90_fused")}


def test_no_maximum_remains_nor_any_sum_of_pointwise_weights():
    for program in swept():
        assert not names_in(program) & (OF_A_MAXIMUM | OF_A_SUM if program.attention.pointwise else OF_A_MAXIMUM)


def test_tune_tries_no_polynomial_for_a_relu():
    values = yaml.safe_load("{arch: sm_100a, dtype: bf16, head_dim: 64, softmax: {function: relu}}")
    first = list(itertools.islice(candidates("relu", values), 6))
    assert len(first) == 6 and not any("polynomial" in str(each) or each.plan.polynomial_exp2 for each in first)


def test_a_fixed_maximum_has_the_backward_of_any_softmax():
    assert render(hopper("offset: 8", "backward")) == render(hopper("", "backward"))


@pytest.mark.parametrize(
    ("softmax", "words", "exponentials"),
    [
        ("offset: 0", "a fixed maximum of 0.0", 1),
        ("function: sigmoid, offset: 8", "sigmoid weights, offset 8.0", 2),
        ("function: ReLU", "relu weights.", 0),
    ],
)
def test_explain_tells_the_weights_and_counts_their_exponentials(softmax, words, exponentials):
    program = hopper(softmax)
    assert words in describe(program) and "never" in describe(program)
    ours, usual = (estimate(each.main).cycles["exponentials"] for each in (program, hopper("")))
    assert ours == exponentials * usual
