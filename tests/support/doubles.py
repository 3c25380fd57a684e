"""Lets the tests of the PyTorch layer run twice: on a GPU, and on the CPU with only the launch replaced.

The CPU run derives, plans and renders the same specs. So under FMHAGEN_RECORD it lists what the GPU run will load.
"""

import dataclasses

import pytest
import torch

from fmhagen.api import functional
from fmhagen.runtime import loader
from tests.support.fakes import TorchAttention


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("loads")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch.device(request.param)


@pytest.fixture
def loads(monkeypatch):
    """The targets that have been loaded, as kernels that run on the CPU."""
    targets = []

    def load_target(target, bundle=None, spec=""):
        targets.append(target)
        interface = target.module.interface

        def launch(*arguments):
            TorchAttention(**interface.model_dump()).launch(*arguments)  # one each, so that threads share nothing

        return dataclasses.replace(TorchAttention(**interface.model_dump()).kernel(), launch=launch)

    monkeypatch.setattr(loader, "load_target", load_target)
    monkeypatch.setattr(loader, "arch_of", lambda device: "sm_90a")
    functional.forget_kernels()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on small tensors and a busy machine, more are many times slower
    yield targets
    torch.set_num_threads(threads)
    functional.forget_kernels()
