"""The DSL programs that GPU tests run besides the shipped kernels.

For a GPU host with no DSL, `python -m tests.support.programs BUNDLE` adds them to a bundle, for FMHAGEN_BUNDLE.
"""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from fmhagen.loading.sources import module_of
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.runtime.store.compiler import compile_script
from fmhagen.runtime.store.target import Target
from tests.support import ROOT

SCRIPTS = Path(__file__).parent / "dsl_scripts"
GENERATED = ROOT / "generated"
PROGRAMS = ("canary", "standalone")
MODULES = {"sm_90a": GENERATED / "hd128_causal_sm90.py", "sm_100a": GENERATED / "hd128_tmemp.py"}


def build(program, module, workdir):
    script = SCRIPTS / f"{program}.py"
    return compile_script([script.resolve(), module.resolve()], module_of(module).interface.arch, workdir)


def library(program, arch, workdir):
    if not (bundle := os.environ.get("FMHAGEN_BUNDLE")):
        return build(program, MODULES[arch], workdir).library
    assert _target(program, arch).key in Bundle(Path(bundle)).entries(), f"run `python -m {__name__} {bundle}`"
    return Bundle(Path(bundle)).library(_target(program, arch))


def _target(program, arch):
    """A bundle knows a program by its script, and by the module that it is given."""
    module = module_of(MODULES[arch])
    return Target(replace(module, name=program, digest=(SCRIPTS / f"{program}.py").read_text() + module.digest))


if __name__ == "__main__":
    for arch, module in MODULES.items():
        for program in PROGRAMS:
            with tempfile.TemporaryDirectory() as workdir:
                Bundle(Path(sys.argv[1])).add(_target(program, arch), build(program, module, Path(workdir)))
