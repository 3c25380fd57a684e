"""A condition's code, on plain numbers: it means what the reference does, and no tile is misjudged by its bounds."""

import itertools
import types

import cutlass
import pytest
import torch
from cutlass import Int32
from hypothesis import given, settings
from hypothesis import strategies as st

from fmhagen.codegen.device.masks import bounds
from fmhagen.codegen.emit import conditions as emitted
from fmhagen.codegen.spec.conditions import COMPARISONS, FUNCTIONS, Label, Operation, parse
from fmhagen.codegen.spec.expressions import ScoreError
from fmhagen.verify import visibility

LEAST, MOST = -(2**31), 2**31 - 1
DOC = Label("doc", "k_pos")
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*does not fit in Int32")  # wrapping round is meant
ARITIES = dict.fromkeys(("+", "-", "*", "//", "%"), 2) | {"neg": 1} | FUNCTIONS


def operations(arities, operands):
    return st.one_of(st.builds(Operation, st.just(sign), st.tuples(*[operands] * n)) for sign, n in arities.items())


numbers = st.recursive(
    st.sampled_from(["q_pos", DOC]) | st.integers(-5, 9) | st.just(MOST), lambda x: operations(ARITIES, x), max_leaves=4
)
conditions = st.recursive(
    operations(dict.fromkeys(COMPARISONS, 2), numbers),
    lambda x: operations({"and": 2, "or": 2, "not": 1}, x),
    max_leaves=3,
)
starts = st.integers(-9, 9) | st.sampled_from([LEAST, MOST - 2, 2**16])
ranges = st.builds(lambda start, length: range(start, start + length), starts, st.integers(1, 3))


@pytest.fixture(scope="module", autouse=True)
def plain_numbers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutlass, "select_", lambda condition, a, b: a if condition else b)
        patch.setattr(cutlass.Boolean, "__invert__", lambda self: cutlass.Boolean(not self))
        for name, pick in (("min", min), ("max", max)):
            patch.setattr(cutlass, name, lambda *values, pick=pick: pick(map(as_number, values), key=int))
        yield


def as_number(value):
    return Int32(value) if isinstance(value, int) else value


def run(body, q_pos, doc):
    names = vars(bounds) | {"query": types.SimpleNamespace(q_pos=q_pos), "key": types.SimpleNamespace(label_doc=doc)}
    exec("def function():\n    " + body.replace("\n", "\n    "), names)
    return names["function"]()


@settings(max_examples=200, deadline=None, derandomize=True)
@given(conditions, ranges, ranges)
def test_a_tile_is_never_misjudged(condition, positions, docs):
    pairs = list(itertools.product(positions, docs))
    q_pos, doc = torch.tensor(pairs, dtype=torch.int32).T
    right = visibility._evaluate(condition, {"q_pos": q_pos, "k_pos": q_pos, DOC: doc}).expand(len(pairs)).tolist()
    assert [bool(run(emitted.pair_code(condition), *map(Int32, pair))) for pair in pairs] == right
    whole = (bounds.Bounds(Int32(each[0]), Int32(each[-1])) for each in (positions, docs))
    surely, possibly = map(bool, run(emitted.bounds_code(condition), *whole))
    assert surely <= all(right) <= any(right) <= possibly
    assert len(pairs) > 1 or surely == possibly or max(map(abs, pairs[0])) > 9 or "2147483647" in str(condition)


@pytest.mark.parametrize(
    ("text", "positions", "docs", "verdict"),
    [
        ("q_pos // 64 == doc[k_pos]", (64, 127), (1, 1), (True, True)),
        ("q_pos // 64 == doc[k_pos]", (64, 127), (2, 9), (False, False)),
        ("q_pos % 64 < 32 or doc[k_pos]", (128, 159), (0, 0), (True, True)),
        ("0 <= q_pos - doc[k_pos] < 10", (100, 163), (0, 63), (False, False)),
    ],
)
def test_bounds_settle_the_usual_tiles(text, positions, docs, verdict):
    whole = (bounds.Bounds(*map(Int32, each)) for each in (positions, docs))
    assert tuple(map(bool, run(emitted.bounds_code(parse(text, ["doc"])), *whole))) == verdict


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os')", "k_pos.real > 1", "doc[0]", "doc[q_pos][k_pos]", "lambda: 1", "True", "None", ""),
        *("k_pos if head else 1", "k_pos in doc", "k_pos is head", "k_pos < 1, 2", "abs(x=k_pos) < 1", "k_pos << 1"),
        *("k_pos ** 2 < 4", "k_pos < 1 # more", "k_pos < 1e3", "k_pos < 1j", "k_pos\0", "(" * 300, "not " * 99 + "doc"),
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ScoreError):
        parse(text, ["doc"])
