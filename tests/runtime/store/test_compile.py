"""Reading a module, compiling it, and what a user is told when the machine lacks something."""

import importlib.metadata
import re
from types import SimpleNamespace

import pytest
import torch

import fmhagen
from fmhagen.cli import main
from fmhagen.loading.sources import module_of, shipped_specs, target_of, targets_of
from fmhagen.runtime import loader
from fmhagen.runtime.call.layout import Layout, pack
from fmhagen.runtime.module import Module
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.runtime.store.target import Target
from tests.support.fakes import CAUSAL, TOY


def variant(old, new):
    assert old in TOY.read_text()
    return Module.parse("toy", TOY.read_text().replace(old, new))


def pretend_gpus(monkeypatch, *capabilities, driver=13):
    gpus = [SimpleNamespace(name="GPU", major=a, minor=b, multi_processor_count=100 + a) for a, b in capabilities]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(compiler, "driver_major", lambda: driver)


def remove_dsl(monkeypatch):
    monkeypatch.setattr(compiler, "DSL_PACKAGE", "no-such-dsl")


def test_interface_is_read_without_running_the_module():
    interface = variant("HEAD_DIM = 64", "raise SystemExit\nHEAD_DIM = 72").interface
    assert (interface.head_dim_qk, interface.mask, interface.statistics) == (72, CAUSAL, ("lse",))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("INTERFACE", "OTHER", "it has no INTERFACE"),
        ("HEAD_DIM = 64", "HEAD_DIM = int('64')", "not a module that `fmhagen build` wrote"),
        ("HEAD_DIM = 64", "HEAD_DIM = (", "not a module that `fmhagen build` wrote"),
        ('"lse")', '"lse", "bias")', "cannot run: .*because of 'bias'"),
    ],
)
def test_a_foreign_module_is_refused(old, new, message):
    with pytest.raises(fmhagen.KernelError, match=message):
        variant(old, new)


def test_key_follows_the_code_and_the_emulator_but_not_the_header():
    toy = module_of(TOY)
    assert Target(variant("# Has a", "# Moved.\n# Has a")).key == Target(toy).key
    emulated = [Target(toy, SimpleNamespace(name=name)) for name in "ab"]
    assert len({target.key for target in [Target(toy), Target(variant("= 64", "= 128")), *emulated]}) == 4


def test_a_name_a_spec_and_its_module_are_one_kernel():
    spec = shipped_specs()["hd256_smemp"]
    module = importlib.import_module("fmhagen.generated.hd256_smemp")
    assert len({target_of(source).key for source in ("hd256_smemp", spec, str(spec), module, module.__file__)}) == 1
    modules = [target.module for target in targets_of([str(spec.parent), str(spec)])]
    assert [each.name for each in modules if each.interface.direction == "forward"] == list(shipped_specs())


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(fmhagen.KernelError, match=r"did you mean hd256_smemp\?"):
        fmhagen.load("hd256_smem")
    with pytest.raises(fmhagen.KernelError, match="there is no file mine/hd256_smemp"):
        fmhagen.load("mine/hd256_smemp")


def test_emulation_applies_to_blackwell_kernels_alone():
    assert target_of("hd256_smemp", emulate=True).capability == (9, 0)
    assert target_of("hd128_causal_sm90", emulate=True).emulator is None


def test_compile_command_goes_on_after_a_kernel_that_fails(tmp_path, capsys):
    broken = tmp_path / "broken.py"
    broken.write_text(TOY.read_text().replace("lse[0] = scale", "lse[0] = scael"))
    assert main(["compile", str(broken), str(TOY), "-o", str(tmp_path / "bundle")]) == 1
    printed = capsys.readouterr()
    assert "the DSL failed on broken" in printed.err and "scael" in printed.err
    assert re.fullmatch(r"toy \(sm_90a\): \d+ registers, 0 bytes of spills, compiled in [\d.]+ s\n", printed.out)
    assert [entry.name for entry in Bundle(tmp_path / "bundle").entries().values()] == ["toy"]


def test_spills_and_lints_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_80")  # the user's settings must not reach the compiler
    body = """values = cute.make_rmem_tensor(64, Float32)
    for index in range(lse.shape[0]):
        values[index] = scale
    lse[0] = values[lse.shape[1]]
    barrier = cute.arch.alloc_smem(Int64, 1)
    cute.arch.mbarrier_init(barrier, 128)
    cute.arch.mbarrier_arrive(barrier)"""
    text = variant("lse[0] = scale", body).text.replace("Int32, cute", "Int32, Int64, cute")
    build = compiler.compile_module(Module.parse("toy", text), tmp_path)
    assert build.spill_bytes >= 256 and 8 <= build.registers <= 255
    assert "fence.mbarrier_init" in build.lints
    assert ".target sm_90a" in build.ptx.read_text()


def test_a_bundle_loads_with_no_dsl_and_no_c_compiler(compiled, tmp_path, monkeypatch):
    Bundle(tmp_path).add(target_of(TOY), compiled(TOY))
    pretend_gpus(monkeypatch, (8, 0), (9, 0))
    remove_dsl(monkeypatch)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("FMHAGEN_BUNDLE", str(tmp_path))
    kernel = fmhagen.load(TOY)
    assert kernel.sm_counts == {torch.device("cuda", 1): 109}
    # The library's own code runs, takes these arguments, and gets as far as seeing that they are not on a GPU.
    tensors = [*[torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16)] * 4, torch.zeros(1, 2, 8)]
    with pytest.raises(ValueError, match="expected device_type=cuda"):
        kernel.launch(pack(map(Layout.of, tensors)), *tensors, 1.0, 2)


def test_a_library_gives_its_kernel_the_layouts_that_it_is_passed(compiled):
    launch = loader.open_library(compiled(TOY).library, "launch")
    tensors = [*[torch.zeros(1024, dtype=torch.bfloat16)] * 4, torch.zeros(16)]
    layouts = [*[Layout.contiguous(1, 8, 2, 64)] * 4, Layout.contiguous(1, 2, 8)]
    with pytest.raises(ValueError, match="expected device_type=cuda"):
        launch(pack(layouts), *tensors, 1.0, 2)
    with pytest.raises(ValueError, match="expected ndim=4"):
        launch(pack(map(Layout.of, tensors)), *tensors, 1.0, 2)
    for wrong, message in [
        ((*tensors, 1.0, 2), "layouts first"),
        ((pack(layouts[1:]), *tensors, 1.0, 2), "one layout for each tensor"),
        ((pack(layouts), None, *tensors[1:], 1.0, 2), "a tensor for each layout"),
    ]:
        with pytest.raises(TypeError, match=message):
            launch(*wrong)


def test_old_driver(compiled, tmp_path, monkeypatch):
    Bundle(tmp_path).add(target_of(TOY), compiled(TOY))
    pretend_gpus(monkeypatch, (9, 0), driver=11)
    with pytest.raises(fmhagen.KernelError, match="this one is for CUDA 11: update the driver"):
        fmhagen.load(TOY, bundle=tmp_path)


def test_no_dsl(monkeypatch, tmp_path, capsys):
    remove_dsl(monkeypatch)
    assert main(["compile", str(TOY), "-o", str(tmp_path)]) == 1
    assert re.search("needs the CuTe DSL.*pip install.*FMHAGEN_BUNDLE", capsys.readouterr().err)


def test_old_dsl(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "4.8.2")
    with pytest.raises(fmhagen.KernelError, match=r"4\.8\.2 is too old"):
        compiler.dsl_version()


def test_no_c_compiler(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["compile", str(TOY), "-o", str(tmp_path)]) == 1
    assert "install gcc" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_no_gpu(command, monkeypatch, capsys):
    pretend_gpus(monkeypatch)
    assert main([command, str(TOY)]) == 1
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpu", "arch", "emulator", "advice"),
    [
        ((9, 0), "sm_100a", None, "`arch: sm_90a`, or check this kernel slowly with emulate=True"),
        ((10, 0), "sm_90a", None, "use a spec with `arch: sm_100a`$"),
        ((10, 0), "sm_100a", SimpleNamespace(name="emulator"), "leave emulation off"),
        ((12, 0), "sm_100a", None, "has 12.0: fmhagen's kernels run on Hopper"),
    ],
)
def test_wrong_gpu(gpu, arch, emulator, advice, monkeypatch):
    pretend_gpus(monkeypatch, gpu)
    with pytest.raises(fmhagen.KernelError, match=advice):
        loader.load_target(Target(variant("sm_90a", arch), emulator))
