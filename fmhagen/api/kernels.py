"""The kernel that serves a call of `attention`. Each is loaded once, and each kind of call is checked once."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch

from fmhagen.api.choice import schedules_for
from fmhagen.api.derive import Options, Traits, choice_of, document_of, explained, is_front_of, traits_of
from fmhagen.codegen.model.arguments import SPEC_KEYS
from fmhagen.codegen.spec.document import Document
from fmhagen.codegen.spec.errors import SpecError
from fmhagen.loading import serving
from fmhagen.runtime import loader
from fmhagen.runtime.call import autograd, checks
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.declared import keywords
from fmhagen.runtime.call.kernel import Call, Kernel, meta_kernel
from fmhagen.runtime.call.memo import Memo, Prepared, Shapes
from fmhagen.runtime.call.recipe import Recipe
from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.hardware import ARCHITECTURES
from fmhagen.runtime.interface import Direction
from fmhagen.runtime.module import Module
from fmhagen.runtime.store import settings
from fmhagen.runtime.store.target import Target

CALLS: Memo[Call] = Memo()
_KERNELS: dict[Traits, Kernel] = {}
_BACKWARDS: dict[Traits, BackwardKernel] = {}


def prepare(given: Tensors, options: Options, heads_first: bool = False) -> Prepared[Call]:
    """Check a call, and find its kernel."""
    autograd.refuse_lost_gradients(given)
    if autograd.needing_gradient(given):
        return _differentiable(given, options._replace(backward=True, bias=autograd.bias_needs_gradient(given)))
    traits = traits_of(given, options)
    kernel = _KERNELS.get(traits) or _load(traits, given)
    checked = kernel.recipe(given, (traits.lse, options.num_splits))
    recipe, resize = checked.then(Recipe.heads_first) if heads_first else checked
    choice, run = choice_of(given, options), kernel.run

    def resized(given: Tensors, shapes: Shapes) -> Call | None:
        """Of a call's traits, only these and its head dims can differ within a kind. Its first tensors are q and k."""
        recipe = resize and resize(given, shapes)
        if (
            recipe is None
            or schedules_for(given, shapes[0], shapes[1], choice) != traits.schedules
            or is_front_of(given["v"], given["k"]) != traits.v_is_k
            or (traits.page_size and traits.page_size != shapes[1][1])
        ):
            return None
        return functools.partial(run, recipe)

    return Prepared(kernel.bound(recipe), resized)


def backward_kernel(traits: Traits) -> BackwardKernel:
    """It is loaded only once a gradient is asked for."""
    if traits not in _BACKWARDS:
        document, module = _usable(traits, loader.arch_of(traits.device), "backward")
        serving.record(document.path, document.text)
        _BACKWARDS[traits] = cast(BackwardKernel, loader.load_target(Target(module), spec=document.text))
    return _BACKWARDS[traits]


def _differentiable(given: Tensors, options: Options) -> Prepared[Call]:
    with torch.no_grad():
        launch = prepare(given, options)
    kernel = None if given["q"].is_meta else functools.partial(backward_kernel, traits_of(given, options))
    step = autograd.Step(torch.ops.fmhagen.attend, tuple(given), keywords(options.keywords()), kernel)
    return launch.then(functools.partial(autograd.differentiable, step=step))


def forget_kernels() -> None:
    """The next call of each kind loads its kernel, as in a new process."""
    _KERNELS.clear()
    _BACKWARDS.clear()
    CALLS.clear()
    _derived.cache_clear()


def default_arch() -> str | None:
    """For tensors that are on no GPU."""
    return loader.named_arch() or (loader.arch_of(torch.device("cuda")) if torch.cuda.is_available() else None)


def _load(traits: Traits, given: Tensors) -> Kernel:
    on_meta = traits.device.type == "meta"
    document, module = _derived(traits, _arch_for_meta()) if on_meta else _usable(traits, loader.arch_of(traits.device))
    checks.check_tensors(module.interface, given, SPEC_KEYS)  # a wrong call is not worth a compilation
    serving.record(document.path, document.text)
    if on_meta:
        return replace(meta_kernel(module.name, module.interface), spec_keys=SPEC_KEYS)
    kernel = cast(Kernel, loader.load_target(Target(module), spec=document.text))
    _KERNELS[traits] = replace(kernel, spec_keys=SPEC_KEYS)
    return _KERNELS[traits]


def _usable(traits: Traits, arch: str, direction: Direction = "forward") -> tuple[Document, Module]:
    """The best kernel for a call. If that is not compiled and may not be, the next that is."""
    best = _derive(traits, arch, direction)
    if serving.lacks(best[1]):
        for other in _stand_ins(traits):
            with contextlib.suppress(SpecError):
                if not serving.lacks((found := _derive(other, arch, direction))[1]):
                    return found
    return best


def _stand_ins(traits: Traits) -> Iterator[Traits]:
    """What was compiled for a call with gradients also serves it without, as a checkpoint or an evaluation needs."""
    for schedule in traits.schedules:
        other = traits._replace(schedules=(schedule, *traits.schedules))
        yield from dict.fromkeys([other, other._replace(lse=True, backward=True)])


def _arch_for_meta() -> str:
    """Shapes are the same on every architecture, so only a record needs to know which."""
    if not settings.folder_in("FMHAGEN_RECORD"):
        return loader.named_arch() or next(iter(ARCHITECTURES))
    if arch := default_arch():
        return arch
    raise KernelError(f"to record a call on meta tensors with no GPU, set FMHAGEN_ARCH to {' or '.join(ARCHITECTURES)}")


def _derive(traits: Traits, arch: str, direction: Direction = "forward") -> tuple[Document, Module]:
    document = document_of(traits, arch)
    with serving.PARSING, explained(traits, arch):
        return document, serving.module_of(document, direction=direction)


_derived = functools.lru_cache(maxsize=64)(_derive)  # no call on meta is warm, and a model makes many alike
