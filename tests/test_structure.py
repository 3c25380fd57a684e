"""The rules of docs/architecture.md that keep a new feature from becoming a special case."""

import ast
import graphlib
import re
from typing import get_args

import pytest

from fmhagen.codegen import families
from fmhagen.codegen.model import arguments, hardware
from fmhagen.codegen.model.program import Direction
from fmhagen.codegen.spec.schema import Arch, DType
from fmhagen.loading.sources import module_of, shipped_specs
from fmhagen.runtime import hardware as runtime_hardware
from tests.support import ROOT

FOLDERS = ("codegen", "runtime", "specs", "fmhagen")
MOST_CONDITIONALS = 25


def source_modules():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("fmhagen.") for path in paths)
    return {f"fmhagen.{name}": path for name, path in zip(names, paths, strict=True)}


def imports_of(name, path):
    """Also those inside functions, where a circle would otherwise hide."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = ".".join([*name.split(".")[: -node.level], *filter(None, [node.module])])
            yield from (f"{home}.{alias.name}" for alias in node.names)


def test_no_import_is_circular():
    modules = source_modules()

    def home_of(name):
        places = (name, f"{name}.__init__", name.rpartition(".")[0], f"{name.rpartition('.')[0]}.__init__")
        return next((place for place in places if place in modules), None)

    graph = {name: {home_of(each) for each in imports_of(name, path)} - {None} for name, path in modules.items()}
    assert "fmhagen.codegen.model.attention" in graph["fmhagen.codegen.families.__init__"]
    graphlib.TopologicalSorter(graph).prepare()


def test_every_architecture_and_element_type_is_in_every_table():
    assert set(get_args(Arch)) == set(hardware.ARCHITECTURES) == set(runtime_hardware.ARCHITECTURES)
    assert set(families.FAMILIES) == {(arch, way) for arch in get_args(Arch) for way in get_args(Direction)}
    assert set(get_args(DType)) == set(hardware.ELEMENTS)
    for name, element in hardware.ELEMENTS.items():
        assert runtime_hardware.ELEMENTS[name].cutlass == element.dsl


def test_each_optional_input_says_which_spec_key_brings_it():
    interfaces = [module_of(name).interface for name in shipped_specs()]
    keywords = {key.partition("[")[0] for each in interfaces for key in map(each.keys.get, each.inputs)}
    assert keywords - {"q", "k", "v"} <= set(arguments.SPEC_KEYS)


@pytest.mark.parametrize("template", sorted((ROOT / "codegen").rglob("*.j2")), ids=lambda path: path.name)
def test_a_template_has_few_conditionals(template):
    tags = " ".join(re.findall(r"\{[{%].*?[%}]\}", template.read_text(), flags=re.DOTALL))
    assert len(re.findall(r"\b(?:el)?if\b", tags)) <= MOST_CONDITIONALS
