"""The grammar of `softmax.score`, and its derivatives. Its errors are in golden/score_errors.txt."""

from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fmhagen.codegen.spec.derivatives import derivative
from fmhagen.codegen.spec.expressions import FUNCTIONS, MAX_LENGTH, VARIABLES, Apply, ScoreError, names, parse, source
from fmhagen.verify import reference

ARITIES = {"+": 2, "-": 2, "*": 2, "/": 2, "neg": 1, **FUNCTIONS}
examples = settings(max_examples=300, deadline=None, derandomize=True)


def operations(inner):
    return st.one_of(st.builds(Apply, st.just(name), st.tuples(*[inner] * count)) for name, count in ARITIES.items())


expressions = st.recursive(st.sampled_from([*VARIABLES, "slope"]) | st.floats(0, 1e38), operations, max_leaves=8)


def test_alibi():
    distance = Apply("abs", (Apply("-", ("q_pos", "k_pos")),))
    tree = parse("score - slope * abs(q_pos - k_pos)", ["slope"])
    assert tree == Apply("-", ("score", Apply("*", ("slope", distance))))
    assert list(names(tree)) == ["score", "slope", "q_pos", "k_pos"]


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        (" ((score))\n*2 ", "score * 2.0"),
        ("(score - head) - 1", "score - head - 1.0"),
        ("score + (head + 1)", "score + (head + 1.0)"),
        ("-(score * head)", "-(score * head)"),
        ("max(score,-1e4)", "max(score, -10000.0)"),
    ],
)
def test_only_the_brackets_that_matter_are_kept(typed, written):
    assert source(parse(typed)) == written


@examples
@given(expressions)
def test_the_text_of_a_tree_parses_to_that_tree(tree):
    assume(len(source(tree)) <= MAX_LENGTH)
    assert parse(source(tree), ["slope"]) == tree


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os')", "score.real", "score[0]", "lambda: 1", "score if head else 1", "(x for x in head)"),
        *("score // 2", "score, head", "abs(*score)", "abs(x=score)", "abs", "score(1)", "True", "1j", "...", ""),
        *("score # more", "score; head", "\uff53core", "score\0", "(" * 200),
    ],
)
def test_the_rest_of_python_is_refused(text):
    with pytest.raises(ScoreError):
        parse(text)


@examples
@given(st.lists(st.sampled_from([*VARIABLES, *FUNCTIONS, *"+-*/(),. \n1e_", "if", "not"]), max_size=12).map("".join))
def test_any_text_gives_a_tree_or_a_fault_inside_it(text):
    try:
        assert set(names(parse(text))) <= set(VARIABLES)
    except ScoreError as error:
        assert 0 <= error.offset <= len(text)


@examples
@given(st.recursive(st.sampled_from(["score", "slope", "k_pos", 0.0, 1.0, 2.5]), operations, max_leaves=6))
def test_a_derivative_is_autograds_at_ties_too(tree):
    values = {
        "score": torch.tensor([0.3, 1.0, -0.7, 2.5], dtype=torch.float64, requires_grad=True),
        "slope": torch.tensor([1.5, 1.0, 0.2, -0.4], dtype=torch.float64, requires_grad=True),
        "k_pos": torch.tensor([3.0, 1.0, 0.0, 7.0], dtype=torch.float64),
    }
    result = reference._evaluate(tree, values) + 0 * (values["score"] + values["slope"])
    gradients = torch.autograd.grad(result.sum(), [values["score"], values["slope"]])
    for name, wanted in zip(("score", "slope"), gradients, strict=True):
        with mock.patch.dict(reference._OPERATIONS, sign=torch.sign):
            got = reference._evaluate(derivative(tree, name), values).expand(4)
        defined = result.isfinite() & wanted.isfinite()
        torch.testing.assert_close(got[defined], wanted[defined])
