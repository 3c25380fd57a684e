"""What users hold must work in every later release. Never change what is here: add the new format beside it."""

import hashlib
import platform
import shutil
import struct

import pytest
import torch
import yaml

import fmhagen
from fmhagen.api.kernels import forget_kernels
from fmhagen.cli import main
from fmhagen.emulate import emulator
from fmhagen.emulate.faults import RULES
from fmhagen.loading.sources import module_of
from fmhagen.runtime import format_1, loader
from fmhagen.runtime.interface import Argument
from fmhagen.workbench import records
from tests.runtime.store.test_compile import pretend_gpus
from tests.support import GOLDEN
from tests.support.machine import pretend_compiler
from tools.released.__main__ import parameters

pytest_plugins = ["tests.support.doubles"]

RELEASED_SPECS = yaml.safe_load((GOLDEN / "release_1_specs.yaml").read_text())
SPEC = """
arch: sm_90a
dtype: bf16
head_dim: 64
mask: causal
batch: varlen
cache: paged
decode: true
tiler: {page: 16}
softmax: {sink: true}
"""


@pytest.fixture(params=["bundle_format_1", "bundle_format_2"])
def launches(request, tmp_path, monkeypatch):
    """Puts the bundle to use, and lists the calls of its library's entry point."""
    calls = []
    bundle = shutil.copytree(GOLDEN / request.param, tmp_path / "kernels")
    (bundle / "served-31f109ab3834.so").write_text("a library")
    pretend_gpus(monkeypatch, (9, 0))
    monkeypatch.setenv("FMHAGEN_BUNDLE", str(bundle))
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(loader, "arch_of", lambda device: "sm_90a")
    monkeypatch.setattr(loader, "suitable_gpus", lambda target: {torch.device("cpu"): 132})
    monkeypatch.setattr(loader, "open_library", lambda _, name: lambda *arguments: calls.append((name, *arguments)))
    yield calls
    forget_kernels()


def inputs():
    q, k, v = (torch.zeros(shape, dtype=torch.bfloat16) for shape in [(2, 4, 64), (3, 16, 2, 64), (3, 16, 2, 64)])
    lengths = {"cu_seqlens_q": [0, 1, 2], "seqlens_k": [9, 9], "page_table": [[0], [1]]}
    return q, k, v, {"sinks": torch.zeros(4)} | {name: torch.tensor(values).int() for name, values in lengths.items()}


def test_a_library_takes_the_shape_of_one_split_and_no_memory(launches):
    q, k, v, others = inputs()
    with pytest.warns(UserWarning, match="another version of fmhagen"):
        fmhagen.attention(q, k, v, causal=True, num_splits=1, return_lse=True, **others)
    ((_, layouts, *_, splits, _, _),) = launches
    assert (splits, struct.unpack("9q", layouts[-72:])) == (None, (4, 1, 2, 4, 72, 576, 288, 72, 1))


@pytest.mark.parametrize("way", ["load", "attention"])
def test_a_bundle_serves_its_spec_and_its_library_is_called_as_it_expects(way, launches, tmp_path):
    q, k, v, others = inputs()
    options = others | {"scale": 0.5, "num_splits": 5, "return_lse": True}
    (tmp_path / "served.yaml").write_text(SPEC)
    with pytest.warns(UserWarning, match="another version of fmhagen"):
        if way == "load":
            out, lse = fmhagen.load(tmp_path / "served.yaml")(q, k, v, **options)
        else:
            out, lse = fmhagen.attention(q, k, v, causal=True, **options)

    ((function, layouts, *tensors, order, splits, scale, sm_count),) = launches
    assert (function, scale, sm_count, order.dtype, splits.dtype) == ("launch", 0.5, 132, torch.int32, torch.float32)
    assert list(map(id, tensors)) == list(map(id, [q, k, v, *others.values(), out, lse]))
    assert list(struct.iter_unpack("9q", layouts)) == [
        (4, 1, 2, 4, 64, 0, 256, 64, 1),
        (4, 3, 16, 2, 64, 2048, 128, 64, 1),
        (4, 3, 16, 2, 64, 2048, 128, 64, 1),
        (1, 4, 0, 0, 0, 1, 0, 0, 0),
        (1, 3, 0, 0, 0, 1, 0, 0, 0),
        (1, 2, 0, 0, 0, 1, 0, 0, 0),
        (2, 2, 1, 0, 0, 1, 1, 0, 0),
        (4, 1, 2, 4, 64, 0, 256, 64, 1),
        (3, 1, 4, 2, 0, 0, 2, 1, 0),
        (2, 3, 2, 0, 0, 2, 1, 0, 0),
        (4, 5, 2, 4, 72, 576, 288, 72, 1),
    ]


@pytest.mark.parametrize("name", RELEASED_SPECS)
def test_a_released_spec_builds_to_a_kernel_with_the_same_arguments(name, tmp_path):
    (spec := tmp_path / "released.yaml").write_text(yaml.safe_dump(RELEASED_SPECS[name]["spec"]))
    module, tensors = module_of(spec), [f"{tensor}: cute.Tensor" for tensor in RELEASED_SPECS[name]["tensors"]]
    scalars = ["scale: Float32", "sm_count: Int32", "stream: cuda.CUstream"]
    assert parameters(module.text).split(", ") == ["self", *tensors, *scalars]
    declared = format_1.declarations(module.interface.model_dump() | {"tensors": module.interface.tensors})
    assert module.interface.arguments == {name: Argument(*row) for name, row in declared.items()}


def test_a_nul_in_a_modules_header_is_refused_and_compiling_mends_it(launches, tmp_path, monkeypatch):
    (spec := tmp_path / "served.yaml").write_text(SPEC)
    (module,) = tmp_path.glob("kernels/*.py")
    module.write_bytes(module.read_bytes().replace(b"# The", b"# \0he", 1))
    with pytest.raises(fmhagen.KernelError, match=r"served in the bundle .* is damaged"):
        fmhagen.load(spec)
    pretend_compiler(monkeypatch)
    assert main(["compile", str(spec), "-o", str(module.parent)]) == 0
    assert fmhagen.load(spec).name == "served"


def test_a_library_of_a_released_emulator_loads_and_its_faults_keep_their_numbers(launches, tmp_path, monkeypatch):
    pretend_compiler(monkeypatch)
    with monkeypatch.context() as release:
        release.setattr(emulator, "_sources_digest", lambda: "566002222c99")
        assert main(["compile", "hd64_tmemp", "--emulate", "-o", str(tmp_path / "emulated")]) == 0
    assert fmhagen.load("hd64_tmemp", bundle=tmp_path / "emulated", emulate=True).name == "hd64_tmemp"
    assert hashlib.sha256(" ".join(list(RULES)[:32]).encode()).hexdigest().startswith("6e41268842a5")


def test_a_record_of_format_1_holds_for_its_module(tmp_path):
    (module,) = (GOLDEN / "bundle_format_1").glob("*.py")
    (tmp_path / "verified").mkdir()
    (tmp_path / "verified" / "served.native.json").write_text(
        '{"format": 1, "module": "a99c4e85a3f682d786b88a166b7e85a63fb70f37c17a0cc3a666cfff2fbf34c5", '
        f'"dsl": "{records.installed_dsl()}", "gpu": "NVIDIA H100 80GB HBM3", "passed": true}}'
    )
    assert records.lookup(tmp_path / "served.py", module.read_text(), emulated=False).passed


def test_the_ops_in_the_first_releases_graphs_still_run(loads, tmp_path):
    q, k, v, others = inputs()
    for tensor in (q, k, v):
        tensor.normal_()
    (tmp_path / "served.yaml").write_text(SPEC)
    kernel, optional = fmhagen.load(tmp_path / "served.yaml"), [*others.values()]
    optional.insert(2, None)  # cu_seqlens_k
    expected = list(kernel(q, k, v, return_lse=True, **others))
    found = torch.ops.fmhagen.attention(q, k, v, [], "", *optional, right=0, return_lse=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    found = torch.ops.fmhagen.kernel(q, k, v, [], "", kernel.key, *optional)
    torch.testing.assert_close(found, expected[:1], rtol=0, atol=0)
