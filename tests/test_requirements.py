"""fmhagen installs beside a server whose DSL is too old to compile with. tools/beside_server.py tries a real one."""

import importlib.metadata
import tomllib

import pytest
from packaging.requirements import Requirement

import fmhagen
from fmhagen.loading.sources import module_of
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.cache import cached_library
from fmhagen.runtime.store.target import Target
from tests.support import ROOT

VLLM = {"apache-tvm-ffi": "0.1.11", "nvidia-cutlass-dsl": "4.8.0", "torch": "2.14.0"}  # the pins of 0.35 and 0.36


def admitted(name, versions):
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    return list(next(each for each in declared if each.name == name).specifier.filter(versions))


@pytest.mark.parametrize("name", VLLM)
def test_vllms_pins_are_admitted(name):
    assert admitted(name, [VLLM[name]])


def test_a_fresh_install_takes_the_dsl_that_compiles():
    assert admitted(compiler.DSL_PACKAGE, ["4.8.0", "4.9.0", "4.9.1", "4.10.0"])[-1] == "4.9.0"


def test_compiling_under_vllms_dsl_names_the_cause_and_the_remedy(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", VLLM.get)
    with pytest.raises(fmhagen.KernelError, match=r"4\.8\.0 is too old.*vLLM.*`fmhagen compile`.*FMHAGEN_BUNDLE"):
        cached_library(Target(module_of("llama3_serving"), None))
