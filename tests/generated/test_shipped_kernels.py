"""What can be shown about every shipped kernel with no GPU."""

import pytest

from fmhagen.codegen.emit.build import plan_file
from fmhagen.loading.sources import module_of, shipped_specs, target_of
from fmhagen.runtime.store.compiler import compile_module
from tests.support import lints, programs
from tools.count_softmax import disassemble

# Tensor-core instructions, then TMA loads, in SASS.
INSTRUCTIONS = {"sm_90a": ("HGMMA", "UTMALDG"), "sm_100a": ("UTCHMMA", "LDTM", "UTMALDG")}


def unexplained(build, name):
    return lints.unexplained(build.lints, plan_file(shipped_specs()[name]).main)


@pytest.mark.parametrize("name", shipped_specs())
def test_compiles_to_tensor_core_code_with_no_spills_and_no_lints(name, compiled):
    arch, build = module_of(name).interface.arch, compiled(name)
    assert f".target {arch}" in build.ptx.read_text()
    sass = disassemble(build.cubin)
    assert [instruction for instruction in INSTRUCTIONS[arch] if instruction not in sass] == []
    assert build.spill_bytes == 0
    assert unexplained(build, name) == []


@pytest.mark.parametrize("name", shipped_specs())
def test_module_compiles_on_its_own_with_static_shapes(name, tmp_path):
    assert unexplained(programs.build("standalone", programs.GENERATED / f"{name}.py", tmp_path), name) == []


def test_emulated_library_links(tmp_path):
    target = target_of("hd64_tmemp", emulate=True)
    assert b"fmhagen_emulator_attach" in compile_module(target.module, tmp_path, target.emulator).library.read_bytes()


def test_canary_compiles_once_for_each_pair_of_layouts(tmp_path):
    assert programs.build("canary", programs.MODULES["sm_90a"], tmp_path).ptx.read_text().count(".entry") == 4
