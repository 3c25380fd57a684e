"""Specs as people type and save them, and as nobody would."""

import random
import re
from pathlib import Path

import pytest
import yaml

from fmhagen.codegen.check import plan_document, try_plan, values_of
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.spec.document import MAX_BYTES, decode_document
from fmhagen.codegen.spec.errors import MAX_PROBLEMS, SpecError
from fmhagen.loading.sources import shipped_specs
from tests.support.fixes import offered_fixes, with_fix

PLAIN = "# Größe\narch: sm_100a\ndtype: bf16\nhead_dim: 128\nmask: causal\ntiler: {q: 128, kv: 128}\n"


def plan_of(data):
    return plan_document(decode_document(data.encode() if isinstance(data, str) else data, "spec.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "  \n", "\t\n", " # why\n\n"])
def test_encodings_and_line_ends(encoding, line_end):
    assert plan_of(PLAIN.replace("\n", line_end).encode(encoding)) == plan_of(PLAIN)


@pytest.mark.parametrize(
    ("plain", "typed"),
    [
        *(("bf16", word) for word in ("BF16", "bfloat16", "torch.bfloat16", "' bf16 '")),
        *(("sm_100a", word) for word in ("sm100", "SM_100", "sm100a", "sm-100a", "B200", "gb200")),
        *(("128", number) for number in ('"128"', "'128'", "128.0", "+128", "!!int 128")),
        *(("causal", mask) for mask in ("Causal", "{right: 0}", "{left: null, right: '0', align: Bottom-Right}")),
        ("head_dim: 128", "head_dim:\n    qk: 128\n    v: 128"),
        ("{q: 128, kv: 128}", "{q: &rows 128, kv: *rows}"),
        ("{q: 128, kv: 128}", "{<<: {q: 128, kv: 64}, kv: 128}"),
        ("{q: 128, kv: 128}", "{kv: 128, <<: [{q: 128}, {q: 256, kv: 64}]}"),
        ("arch: sm_100a\ndtype: bf16", "common: &common {arch: sm_100a, dtype: bf16}\n<<: *common"),
        ("arch:", "%YAML 1.2\n---\narch:"),
        ("mask:", "softmax:\n  # sink: true\nmask:"),
        ("mask:", "decode: no\nsoftmax: {normalize: 'True', lse: on}\nmask:"),
    ],
)
def test_other_spellings_give_the_same_module(plain, typed):
    assert render(plan_of(PLAIN.replace(plain, typed))) == render(plan_of(PLAIN))


def test_fp16_and_hopper_spellings():
    attention = plan_of('{"arch": "SM90", "dtype": "Float16", "head_dim": 64, "mask": "None"}').attention
    assert (attention.arch, attention.dtype, attention.masked) == ("sm_90a", "fp16", False)


def test_positions_survive_windows_files():
    with pytest.raises(SpecError, match=r"^spec.yaml:5:7: .* not casual\n  5 \| mask: casual\n"):
        plan_of(PLAIN.replace("causal", "casual").replace("\n", "\r\n").encode("utf-16"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * MAX_BYTES, "nested more than 32"),
        ("a: [" + "1, " * 300_000 + "]", "more than 10000 values"),
        ("a: [&a " + "x" * 400_000 + ", *a" * 4000 + "]", "more than 10000 values"),
        ("? " + "k" * 500_000 + "\n: 1", "unknown key"),
        ("".join(f"key{n}: 1\n" for n in range(4000)), "and 3983 more"),
        ("head_dim: " + "9" * 500_000, "decimal number"),
    ],
    ids=lambda value: value[:12],
)
def test_a_huge_spec_gets_a_short_error(text, cause):
    with pytest.raises(SpecError, match=cause) as refused:
        plan_of(text)
    assert len(str(refused.value)) < 250 * MAX_PROBLEMS


WORD = re.compile(r"[\w.]+")
MARKS = [
    *":-{}[],#&*!|>'\"%@`?\\\t\r\n \0\ufeff\u2028\xa0",
    "<<: ",
    "&a ",
    "*a",
    "---\n",
    "!!float ",
    "!!set ",
    '"\\ud800"',
]
ODD = ["null", "true", "-1", "0", "1e9", "1e999", ".nan", "064", "1:30", "2026-01-01", "[]", "{}", "''", "9" * 40, "="]
SIZES = ["1", "2", "3", "4", "7", "8", "16", "32", "64", "72", "96", "128", "192", "256", "320", "512", "576", "4096"]


def mutated(rng, text, lines, words):
    """One edit: to a character, a word, a number or a line. `lines` and `words` come from all the shipped specs."""
    at, own = rng.randrange(len(text) + 1), text.splitlines(keepends=True)
    kind = rng.randrange(8)
    if kind == 0:
        return text[:at] + text[at + rng.choice([1, 1, 5, 1000]) :]
    if kind == 1:
        return text[:at] + rng.choice(MARKS) + text[at:]
    if kind in (2, 3, 4, 5):
        pattern, choices = (WORD, rng.choice([words, words, ODD])) if kind < 4 else (re.compile(r"\b\d+\b"), SIZES)
        spans = [match.span() for match in pattern.finditer(text)]
        start, end = rng.choice(spans or [(at, at)])
        return text[:start] + rng.choice(choices) + text[end:]
    line = rng.randrange(len(own) + 1)
    return "".join([*own[:line], *[rng.choice(lines)] * (kind == 6), *own[line + (kind == 7) :]])


def test_ten_thousand_mutations_build_or_are_refused_in_good_form():
    rng = random.Random(0)
    texts = [re.sub(r"(?m)^#.*\n", "", Path(spec).read_text()) for spec in shipped_specs().values()]
    lines, words = "".join(texts).splitlines(keepends=True), sorted(set(WORD.findall(" ".join(texts))))
    modules, refused = {}, 0
    for _ in range(10_000):
        text = rng.choice(texts)
        for _ in range(rng.choice([1, 1, 2, 3])):
            text = mutated(rng, text, lines, words)
        try:
            plan = plan_of(text)
            if repr(plan) not in modules:
                modules[repr(plan)] = render(plan)  # linking also parses it
        except SpecError as error:
            refused += 1
            assert_good_form(text, str(error))
        except Exception as error:
            error.add_note(f"the spec: {text!r}")
            raise
    assert len(modules) > 200 and refused > 4000


def assert_good_form(text, message):
    assert re.match(r"spec\.yaml:\d+:\d+: error: \S", message), text
    assert all(line.isprintable() for line in message.split("\n")), text
    offers = offered_fixes(message)
    for fix in offers[0] if len(offers) == 1 else []:
        values = values_of(decode_document(text.encode(), "spec.yaml"))
        assert try_plan(with_fix(values, fix)), f"{fix} does not mend\n{yaml.safe_dump(values)}"
