"""Every error, word for word. To add one, append `=== title`, a spec and `==>` to a file in golden/, and run
`pytest tests/codegen/spec/test_errors.py --update-goldens`."""

import ast
import re
import sys
from pathlib import Path

import pytest
import yaml

from fmhagen.codegen.check import plan_document
from fmhagen.codegen.emit import build
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.spec import errors, expressions
from fmhagen.codegen.spec.document import MAX_BYTES, parse_document
from tests.support import GOLDEN
from tests.support.fixes import offered_fixes, with_fix

CODEGEN = Path(errors.__file__).parents[1]
FILES = [GOLDEN / f"{stage}_errors.txt" for stage in ("reading", "score", "planning")]
SPEC = "arch: sm_90a\ndtype: bf16\nhead_dim: 64\n"
# The calls that can make an error.
REFUSERS = {"Refusal", "ScoreError", "Problem", "refuse_file", "_fatal", "_note", "choose", "refuse_if_set"}


def cases(file):
    return re.findall(r"^=== (.*)\n((?s:.*?))^==>$", file.read_text(), re.MULTILINE)


def error_of(spec):
    """<U+0009> in a golden file stands for that character, which an editor might not keep."""
    text = re.sub(r"<U\+(\w{4})>", lambda match: chr(int(match[1], 16)), spec)
    try:
        plan_document(parse_document(text, "spec.yaml"))
    except errors.SpecError as error:
        return str(error)
    pytest.fail(f"this spec is not refused:\n{spec}")


def file_errors():
    """The errors that are about files, or what is asked of one. Writes into the working directory."""
    files = {"a-b.yaml": SPEC, "a_b.yaml": SPEC, "mine.yaml": SPEC, "mine.py": "", "big.yaml": "#" * (MAX_BYTES + 1)}
    for name, text in files.items():
        Path(name).write_text(text)
    Path("empty").mkdir()
    for names in (["gone.yaml"], ["mine.py"], ["empty"], ["big.yaml"], ["a-b.yaml", "a_b.yaml"], ["mine.yaml"]):
        with pytest.raises(errors.SpecError) as refused:
            build.generate(build.find_specs(map(Path, names)), Path())
        yield f"{refused.value}\n"
    with pytest.raises(errors.SpecError) as refused:
        plan_document(parse_document(SPEC, "mine.yaml"), "backward")
    yield f"{refused.value}\n"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_errors_in_a_spec(file, golden):
    golden(file, "".join(f"=== {title}\n{spec}==>\n{error_of(spec)}\n\n" for title, spec in cases(file)))


def test_errors_about_files(golden, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    golden(GOLDEN / "file_errors.txt", "".join(file_errors()))


def test_every_offered_fix_builds():
    """Where a spec has several errors, each fix is tried with the first that is offered for each of the others."""
    tried = 0
    for _, spec in [case for file in FILES for case in cases(file)]:
        offers = offered_fixes(error_of(spec))
        for index, fixes in enumerate(offers if all(offers) else []):
            for fix in fixes:
                values = yaml.safe_load(spec)
                for edit in [*(others[0] for others in offers[:index] + offers[index + 1 :]), fix]:
                    values = with_fix(values, edit)
                ast.parse(render(plan_document(parse_document(yaml.safe_dump(values, sort_keys=False), fix))))
                tried += 1
    assert tried >= 40


def refusing_lines():
    for path in CODEGEN.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if "device" not in path.parts else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in REFUSERS:
                yield str(path), node.lineno


def test_every_line_that_refuses_has_a_golden_case(tmp_path, monkeypatch):
    reached = set()

    def recording(initialize):
        def wrapper(*arguments, **keywords):
            frame = sys._getframe(1)
            while frame:
                reached.add((frame.f_code.co_filename, frame.f_lineno))
                frame = frame.f_back
            initialize(*arguments, **keywords)

        return wrapper

    for kind in (errors.Refusal, errors.Problem, errors.SpecError, expressions.ScoreError, yaml.MarkedYAMLError):
        monkeypatch.setattr(kind, "__init__", recording(kind.__init__))
    monkeypatch.chdir(tmp_path)
    list(file_errors())
    for _, spec in [case for file in FILES for case in cases(file)]:
        error_of(spec)
    unreached = [f"{file}:{line}" for file, line in sorted(set(refusing_lines()) - reached)]
    assert not unreached, "\n".join(["add a golden case for", *unreached])
