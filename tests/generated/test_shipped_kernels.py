"""What can be shown about every shipped kernel with no GPU."""

import re

import pytest

from fmhagen.codegen.emit.build import plan_file
from fmhagen.codegen.families import FAMILIES
from fmhagen.loading.sources import module_of, target_of
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.compiler import compile_module, compile_script
from fmhagen.workbench.records import Verification, record_path
from fmhagen.workbench.sass import disassemble, score_loop
from tests.generated.shipped import path_of, shipped_programs
from tests.support import lints, programs

# Tensor-core instructions, then TMA loads, in SASS.
INSTRUCTIONS = {"sm_90a": ("HGMMA", "UTMALDG"), "sm_100a": ("UTCHMMA", "LDTM", "UTMALDG")}
OWN_INSTRUCTIONS = {
    "sm90_scatter": ("HGMMA", "LDGSTS"),  # it gathers every operand with cp.async
    "sm90_thin": ("HMMA", "UTMALDG"),
}
UNSHIPPED = {
    "sm100_stored": "arch: sm_103a\nhead_dim: 512\nmask: causal\n",
    "sm100_scatter": "arch: sm_100a\nhead_dim: {qk: 576, v: 512}\noperands: {v: k}\nmask: {indices: true}\n",
}


def unexplained(build, name):
    return lints.unexplained(build.lints, shipped_programs()[name].main)


def first_of_each_kind():
    """The modules that between them have every family and every small kernel."""
    firsts = {}
    for name, program in shipped_programs().items():
        for kind in (program.family, *(kernel.name for kernel in program.kernels if kernel is not program.main)):
            firsts.setdefault(kind, name)
    return sorted(set(firsts.values()))


@pytest.mark.parametrize("name", shipped_programs())
def test_compiles_to_tensor_core_code_with_no_spills_and_no_lints(name, compiled):
    arch, build = module_of(path_of(name)).interface.arch, compiled(path_of(name))
    assert f".target {arch}" in build.ptx.read_text()
    sass = disassemble(build.cubin)
    expected = OWN_INSTRUCTIONS.get(shipped_programs()[name].family, INSTRUCTIONS[arch])
    assert [instruction for instruction in expected if instruction not in sass] == []
    assert build.spill_bytes == 0
    loop = score_loop(sass, module_of(path_of(name)).interface.direction)
    assert loop.opcodes["MUFU"] > loop.scores / 2, "the loop that is counted is not the softmax's"
    assert unexplained(build, name) == []


@pytest.mark.parametrize("name", first_of_each_kind())
def test_module_compiles_on_its_own_with_static_shapes(name, tmp_path):
    assert unexplained(programs.build("standalone", path_of(name), tmp_path), name) == []


def test_the_kernel_with_the_fewest_registers_to_spare_does_not_spill(compiled, tmp_path):
    """It is the first to show a DSL that keeps P in fp32 for longer."""
    spec = tmp_path / "tight.yaml"
    spec.write_text("arch: sm_90a\ndtype: bf16\nhead_dim: 64\n")
    assert compiled(spec).spill_bytes == 0


@pytest.mark.parametrize("name", ["llama3_serving", "llama3_paged_decode_sm100", "hd128_causal_sm90"])
def test_no_unsigned_range_check_lets_a_negative_number_through(name, tmp_path, monkeypatch):
    def compile_checked(command, *rest, **options):
        return compile_script([programs.SCRIPTS / "unsigned.py", *command], *rest, **options)

    monkeypatch.setattr(compiler, "compile_script", compile_checked)
    assert ".entry" in compile_module(module_of(path_of(name)), tmp_path).ptx.read_text()


def test_every_family_has_a_shipped_module_or_is_compiled_here():
    families = {family.name for listed in FAMILIES.values() for family in listed}
    assert {program.family for program in shipped_programs().values()} == families - set(UNSHIPPED)


@pytest.mark.parametrize("family", UNSHIPPED)
def test_a_family_with_no_shipped_module_compiles_with_no_spills_and_no_lints(family, tmp_path):
    spec = tmp_path / "spec.yaml"
    spec.write_text(f"dtype: bf16\nbackward: true\n{UNSHIPPED[family]}")
    program, build = plan_file(spec, "backward"), compile_module(module_of(spec, "backward"), tmp_path)
    assert program.family == family and "UTCHMMA" in disassemble(build.cubin)
    assert (build.spill_bytes, lints.unexplained(build.lints, program.main)) == (0, [])


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("head_dim: 256\nq_dtype: e4m3", {"QGMMA"}),
        ("head_dim: 128\nq_dtype: e4m3", {"QGMMA", "HGMMA"}),
        ("head_dim: 128", {"HGMMA"}),
        ("head_dim: 512", {"HGMMA"}),
    ],
)
def test_hoppers_fp8_products_run_on_the_right_tensor_cores_in_groups(lines, expected, tmp_path):
    """Where ptxas cannot keep a group of MMAs in flight it waits after each, with a warning that the DSL hides."""
    spec = tmp_path / "spec.yaml"
    spec.write_text(f"arch: sm_90a\ndtype: bf16\nkv_dtype: e4m3\n{lines}\n")
    build = compile_module(module_of(spec), tmp_path)
    sass = disassemble(build.cubin)
    assert set(re.findall("[HQ]GMMA", sass)) == expected
    assert 2 * sass.count("WARPGROUP.DEPBAR") < sass.count("GMMA")
    assert lints.unexplained(build.lints, plan_file(spec).main) == []


def test_a_slot_that_was_read_into_registers_is_freed_only_after_a_fence(compiled):
    sass = disassemble(compiled(path_of("llama3_fp8_decode")).cubin)
    order = " ".join(re.findall(r"LDSM|FENCE\.VIEW\.ASYNC|SYNCS\.ARRIVE", sass))
    assert order.count("LDSM FENCE.VIEW.ASYNC SYNCS.ARRIVE") == 2 and "LDSM SYNCS" not in order


def test_the_last_verify_of_every_module_passed():
    """It may have been of older code, since a change can be made with no GPU. `fmhagen diff` says so then."""
    paths = {name: [record_path(path_of(name), emulated) for emulated in (False, True)] for name in shipped_programs()}
    outcomes = {
        name: {Verification.model_validate_json(path.read_text()).passed for path in either if path.exists()}
        for name, either in paths.items()
    }
    assert [name for name, passed in outcomes.items() if passed != {True}] == []


def test_emulated_library_links(tmp_path):
    target = target_of("hd64_tmemp", emulate=True)
    assert b"fmhagen_emulator_attach" in compile_module(target.module, tmp_path, target.emulator).library.read_bytes()


def test_canary_compiles_once_for_each_pair_of_layouts(tmp_path):
    assert programs.build("canary", programs.MODULES["sm_90a"], tmp_path).ptx.read_text().count(".entry") == 4
