"""A spec's backward in records, bundles and the cache, and beside a generated module."""

import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fmhagen
from fmhagen.api.kernels import forget_kernels
from fmhagen.cli import main
from fmhagen.loading import rendered
from fmhagen.loading.sources import module_of, modules_of, targets_of
from fmhagen.runtime import loader
from tests.loading.test_serving import SPEC, compilations  # noqa: F401


@pytest.fixture(autouse=True)
def compiled(compilations, monkeypatch):  # noqa: F811
    monkeypatch.setattr(loader, "arch_of", lambda device: "sm_90a")
    monkeypatch.setattr(loader, "suitable_gpus", lambda target: {torch.device("cpu"): 132})
    forget_kernels()
    yield compilations
    forget_kernels()


def leaves(device="cpu"):
    return [torch.zeros(1, 9, 2, 64, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in "qkv"]


def train(function, device="cpu"):
    """A reentrant checkpoint calls it first with no gradients."""
    tensors = leaves(device)
    checkpoint(function, *tensors, use_reentrant=True).sum().backward()
    assert all(each.grad.shape == each.shape for each in tensors)


def use_bundle(monkeypatch, folder, *specs):
    assert main(["compile", *map(str, specs), "-o", str(folder)]) == 0
    monkeypatch.setenv("FMHAGEN_BUNDLE", str(folder))
    forget_kernels()


def test_only_a_call_that_needs_a_gradient_has_backward_in_its_spec():
    start, order = f"{SPEC}tiler:\n  q: 256\n", "schedule:\n  order: dynamic\n"
    assert fmhagen.spec_for(*leaves(), arch="sm_90a", deterministic=True) == f"{start}{order}backward: true\n"
    with torch.no_grad():
        assert fmhagen.spec_for(*leaves(), arch="sm_90a") == f"{start}softmax:\n  lse: false\n{order}"


def test_the_bundle_of_one_spec_serves_a_call_with_and_without_gradients(compiled, tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text(fmhagen.spec_for(*leaves(), arch="sm_90a"))
    use_bundle(monkeypatch, tmp_path / "kernels", tmp_path / "mine.yaml")
    with monkeypatch.context() as patch:
        patch.delattr(rendered, "today")  # the bundle has both modules' text
        train(fmhagen.load(tmp_path / "mine.yaml"))
    train(fmhagen.attention)
    assert sorted(compiled) == ["mine", "mine_backward"]
    with pytest.raises(fmhagen.KernelError, match=r"(?s)does not hold.*mask: causal.*lse: false"), torch.no_grad():
        fmhagen.attention(*leaves(), causal=True)


def test_so_does_a_cache_that_may_not_compile(compiled, monkeypatch):
    out = fmhagen.attention(*leaves())
    monkeypatch.setenv("FMHAGEN_NO_COMPILE", "1")
    with pytest.raises(fmhagen.KernelError, match=r"(?s)does not hold \w+_backward.*backward: true"):
        out.sum().backward(retain_graph=True)
    monkeypatch.setenv("FMHAGEN_NO_COMPILE", "0")
    out.sum().backward()
    monkeypatch.setenv("FMHAGEN_NO_COMPILE", "1")
    forget_kernels()
    train(fmhagen.attention)
    assert len(compiled) == 2


def test_a_record_on_meta_serves_training(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("FMHAGEN_ARCH", "sm_90a")
    monkeypatch.setenv("FMHAGEN_RECORD", str(tmp_path / "used"))
    train(fmhagen.attention, "meta")
    assert not compiled
    use_bundle(monkeypatch, tmp_path / "kernels", tmp_path / "used")
    train(fmhagen.attention)
    assert len(compiled) == 3


@pytest.fixture
def built(tmp_path):
    """A generated module, with its backward beside it."""
    (spec := tmp_path / "mine.yaml").write_text(f"{SPEC}backward: true\n")
    for module in modules_of(spec):
        (tmp_path / f"{module.name}.py").write_text(module.text)
    return tmp_path / "mine.py"


def test_a_generated_module_brings_the_backward_beside_it(built, compiled):
    beside = built.with_stem("mine_backward")
    for named in ([built], [built, beside], [built.with_suffix(".yaml")]):
        assert [target.module.name for target in targets_of(map(str, named))] == ["mine", "mine_backward"]
    assert module_of(built, "backward") == module_of(beside)
    with pytest.raises(fmhagen.KernelError, match="is a backward module"):
        fmhagen.load(beside)

    stored = pickle.dumps(fmhagen.load(built))
    assert compiled == ["mine"]
    beside.unlink()
    train(pickle.loads(stored))
    with pytest.raises(ValueError, match="add `backward: true`"):
        train(fmhagen.load(built))


def test_the_backward_of_another_spec_is_refused(built):
    (spec := built.with_suffix(".yaml")).write_text(f"{SPEC}mask: causal\n")
    built.write_text(module_of(spec).text)
    with pytest.raises(fmhagen.KernelError, match="mine_backward was built from another spec"):
        train(fmhagen.load(built))
