"""Puts fmhagen under torch's own attention, on a GPU or with the stand-ins of doubles.py, and sees what then runs."""

import contextlib
import re
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, restore_flash_attention_impl, sdpa_kernel

import fmhagen
from fmhagen.integrations import aten

TORCHS = re.compile("pytorch_flash|fmha_cutlass|cudnn|efficient_attention|attention_math|attention_for_cpu")
OURS = "kernel_cutlass_kernel"  # as the DSL names a module's main kernels


@contextlib.contextmanager
def activated(device):
    fmhagen.register_torch()
    with mock.patch.object(aten, "_DEVICE", device.type):
        activate_flash_attention_impl("fmhagen")
    try:
        yield
    finally:
        restore_flash_attention_impl()


@contextlib.contextmanager
def profiled():
    """At its end, the set has the names of the ops and kernels that ran."""
    names = set()
    with torch.profiler.profile(acc_events=True) as profile:
        yield names
    names.update(event.name for event in profile.events())


@contextlib.contextmanager
def only_ours(device):
    with profiled() as names:
        yield names
    assert not [name for name in names if TORCHS.search(name)]
    assert device.type == "cpu" or any(OURS in name for name in names)


def sdpa(*arguments, **options):
    """Looked up at each call, since context_parallel replaces it."""
    return F.scaled_dot_product_attention(*arguments, **options)


def results(function, tensors):
    """The output, and the gradients under a loss whose weights are exact in any dtype."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    with torch.enable_grad():
        out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, weights_like(out))]


def weights_like(out):
    return ((torch.arange(out.numel(), device=out.device).view(out.shape) * 37 % 31 - 15) / 8).to(out.dtype)


def exact_results(function, tensors):
    with sdpa_kernel(SDPBackend.MATH):
        return results(function, [each.double() for each in tensors])


def assert_close(found, expected):
    """An output, then gradients, within the limits for bf16."""
    errors = [float((ours.double() - exact).norm() / exact.norm()) for ours, exact in zip(found, expected, strict=True)]
    print("relative errors:", *(f"{error:.1e}" for error in errors))
    assert errors[0] <= 5e-3 and all(error <= 8e-3 for error in errors[1:])
