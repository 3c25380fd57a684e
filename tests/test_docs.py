"""The examples in the manual. `pytest --update-goldens` rewrites those that are the product's own output."""

import re
from pathlib import Path

import pytest

from fmhagen.codegen.build import plan_file
from fmhagen.codegen.check import plan_document
from fmhagen.codegen.document import parse_document
from fmhagen.codegen.errors import SpecError
from fmhagen.codegen.picture import svg

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def yaml_blocks(page):
    return re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)


def with_replaced(page, pattern, text):
    replaced, found = re.subn(pattern, lambda _: text, page.read_text())
    assert found == 1
    return replaced


def test_every_whole_spec_in_the_manual_plans():
    pages = [ROOT / "README.md", *DOCS.glob("*.md")]
    specs = [(block, page.name) for page in pages for block in yaml_blocks(page) if block.startswith("arch:")]
    assert len([plan_document(parse_document(*spec)) for spec in specs]) >= 5


def test_the_tutorials_error(golden):
    page = DOCS / "tutorial.md"
    with pytest.raises(SpecError) as refused:
        plan_document(parse_document("".join(yaml_blocks(page)), "specs/local.yaml"))
    golden(page, with_replaced(page, r"specs/local\.yaml:\d[^`]*", f"{refused.value}\n"))


def test_the_picture(golden):
    golden(DOCS / "plan.svg", svg(plan_file(ROOT / "specs" / "hd128_causal_sm100.yaml"), "hd128_causal_sm100"))
