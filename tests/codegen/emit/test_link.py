import ast

import pytest

from fmhagen.codegen.emit import library, link

DEVICE = {
    "a.py": """
import math
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Float32

from .b import far

LIMIT = 4


@cute.jit
def near(x: Int32):
    return far(x)  # type: ignore[misc]


def unused(x: Float32):
    return math.pi


class Pair(NamedTuple):
    unused: int

    def scaled(self):
        return [LIMIT * far for far in self]

    def first(self):
        return self.scaled()[0]


class Other(Pair):
    def scaled(self):
        return [far(1)]
""",
    "b.py": "def far(x):\n    return x\n",
}


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    for name, text in DEVICE.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(library, "DEVICE", tmp_path)
    monkeypatch.setattr(link, "library", library.library.__wrapped__)
    return tmp_path


def helpers_for(body):
    helpers = link.link(link.IMPORTS_MARK + body).partition(link.HELPERS_HEADING)[2]
    return [getattr(node, "name", None) or node.targets[0].id for node in ast.parse(helpers).body]


def test_a_module_gets_the_helpers_and_imports_that_it_reaches():
    assert link.link(f"{link.IMPORTS_MARK}\ndef main():\n    near(1)\n") == (
        "from __future__ import annotations\n\nimport cutlass.cute as cute\nfrom cutlass import Int32\n\n"
        f"def main():\n    near(1)\n\n\n{link.HELPERS_HEADING}\n\n"
        "@cute.jit\ndef near(x: Int32):\n    return far(x)\n\n\ndef far(x):\n    return x\n"
    )


@pytest.mark.parametrize(
    ("body", "helpers"),
    [
        ("def main(pair: Pair): ...", ["Pair"]),
        ("def main(pair: Pair):\n    pair.first()", ["LIMIT", "Pair"]),
        ("class Own:\n    pair: Pair", ["Pair"]),
        ("def main():\n    def inner():\n        return far", ["far"]),
        ("def main(near):\n    far = near\n    return far, lambda: near", []),
        ("def main(x):\n    return x.near(far=1), 'unused'  # Pair", []),
        ("def near(): ...\ndef main():\n    near()", []),
        ("def main(far): ...\ndef other():\n    far()", ["far"]),
    ],
)
def test_only_a_global_name_reaches_a_helper(body, helpers):
    assert helpers_for(body) == helpers


def test_a_class_comes_with_what_it_inherits_and_only_the_methods_reached():
    module = {}
    exec(link.link(f"{link.IMPORTS_MARK}def main():\n    return Other(0).first()\n"), module)
    assert (module["main"](), "Pair" in module, "LIMIT" in module) == (1, False, False)


def test_a_method_that_nobody_calls_changes_no_module(device):
    body = f"{link.IMPORTS_MARK}def main(pair: Pair):\n    return pair.first()\n"
    before = link.link(body)
    (device / "a.py").write_text(DEVICE["a.py"].replace("    def first", "    def idle(self): ...\n\n    def first"))
    assert link.link(body) == before


def test_two_helpers_of_one_name_are_a_fault(device):
    (device / "c.py").write_text("def far(): ...\n")
    with pytest.raises(RuntimeError, match="two device helpers are named far"):
        link.link("")
