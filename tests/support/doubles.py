"""Lets the tests of the PyTorch layer run twice: on a GPU, and on the CPU with only the launch replaced.

The CPU run derives, plans and renders the same specs. So under FMHAGEN_RECORD it lists what the GPU run will load.
"""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

import fmhagen
from fmhagen.api.kernels import forget_kernels
from fmhagen.runtime import loader
from tests.support.fake_masks import MaskedAttention, MaskedBackward
from tests.support.fake_weights import OffsetAttention, PointwiseBackward


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("loads")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch.device(request.param)


@pytest.fixture
def loads():
    """The targets that have been loaded, as kernels that run on the CPU."""
    with kernels_on_the_cpu() as targets:
        yield targets


@contextlib.contextmanager
def kernels_on_the_cpu():
    targets = []

    def load_target(target, bundle=None, spec=""):
        targets.append(target)
        interface = target.module.interface
        fakes = (MaskedAttention, MaskedBackward) if interface.offset is None else (OffsetAttention, PointwiseBackward)
        fake = fakes[interface.direction == "backward"]

        def launch(*arguments):
            fake(**interface.model_dump()).launch(*arguments)  # one each, so that threads share nothing

        return dataclasses.replace(fake(**interface.model_dump()).kernel(), launch=launch)

    forget_kernels()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on small tensors and a busy machine, more are many times slower
    with mock.patch.multiple(loader, load_target=load_target, arch_of=lambda device: "sm_90a"):
        yield targets
    torch.set_num_threads(threads)
    forget_kernels()


@pytest.fixture
def load(device, tmp_path):
    """`load(lines)` is a kernel at head_dim 128 for this machine."""

    def kernel(lines):
        arch = loader.arch_of(device)
        (tmp_path / "traced.yaml").write_text(f"arch: {arch}\ndtype: bf16\nhead_dim: 128\n{lines}\n")
        return fmhagen.load(tmp_path / "traced.yaml")

    return kernel
