"""Attention with no spec to write: each call derives one from its arguments and its GPU."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fmhagen.api.derive import Options, Traits, Window, band_of, document_of, traits_of
from fmhagen.codegen.check import plan_document
from fmhagen.codegen.model.arguments import SPEC_KEYS
from fmhagen.loading import serving
from fmhagen.runtime import loader
from fmhagen.runtime.call import checks, ops
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.call.memo import Memo
from fmhagen.runtime.call.tensors import Tensors, gather
from fmhagen.runtime.hardware import ARCHITECTURES
from fmhagen.runtime.store.target import Target

Call = Callable[[Tensors, float | None], Any]  # takes the tensors and the scale
CALLS: Memo[Call] = Memo()
_KERNELS: dict[Traits, Kernel] = {}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score: str | None = None,
    parameters: Mapping[str, Tensor] | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    decode: bool | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention on (batch, seq, heads, dim) tensors: the output, or with `return_lse` (out, lse).

    `window=n` shows a query the keys fewer than n positions away, and `window=(left, right)` those from `left` before
    it to `right` after it. `align` says whether the last query or the first lines up with the same end of the keys.
    `decode` picks the kernel that splits the keys among SMs; by default it serves up to four queries a sequence.
    The first call of each kind loads its kernel as `fmhagen.load` does. The rest are as for a loaded kernel.
    """
    given = gather(
        q=q,
        k=k,
        v=v,
        sinks=sinks,
        parameters=parameters,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqlens_k=seqlens_k,
        page_table=page_table,
    )
    options = Options(*band_of(causal, window), align, softcap, score, decode, num_splits, return_lse)
    if not ops.is_traced(q):
        return CALLS.recall(prepare, given, options)(given, scale)
    out, lse = ops.call_op(torch.ops.fmhagen.attend, given, scale=scale, **options._asdict())
    return (out, lse) if return_lse else out


def spec_for(q: Tensor, k: Tensor, v: Tensor, *, arch: str | None = None, **options: Any) -> str:
    """The YAML text of the spec that `attention(q, k, v, **options)` uses.

    The tensors may be on any device, `meta` included. `arch` defaults to that of q's GPU, or else of the current GPU.
    """
    if unknown := options.keys() - (attention.__kwdefaults__ or {}).keys():
        raise TypeError(f"spec_for() got an unexpected keyword argument {min(unknown)!r}")
    if options.get("cu_seqlens_k") is not None and options.get("cu_seqlens_q") is None:
        raise TypeError("cu_seqlens_k needs cu_seqlens_q")
    band = band_of(options.pop("causal", False), options.pop("window", None))
    settings = Options(*band, **{name: options.pop(name) for name in Options._fields if name in options})
    traits = traits_of(gather(q=q, k=k, v=v, **options | {"scale": None}), settings)
    if arch is None and not torch.cuda.is_available():
        choices = " or ".join(f"arch={name!r}" for name in ARCHITECTURES)
        raise ValueError(f"there is no GPU to take the architecture from: pass {choices}")
    document = document_of(traits, arch or loader.arch_of(q.device if q.is_cuda else torch.device("cuda")))
    plan_document(document)
    return document.text


def prepare(given: Tensors, options: Options, heads_first: bool = False) -> Call:
    """Check a call, and find its kernel."""
    traits = traits_of(given, options)
    kernel = _KERNELS.get(traits)
    if kernel is None:
        kernel = _KERNELS[traits] = _load(traits, given)
    recipe = kernel.recipe(given, (options.return_lse, options.num_splits))
    return functools.partial(kernel.run, recipe.heads_first() if heads_first else recipe)


def forget_kernels() -> None:
    """The next call of each kind loads its kernel, as in a new process."""
    _KERNELS.clear()
    CALLS.clear()


def _load(traits: Traits, given: Tensors) -> Kernel:
    document = document_of(traits, loader.arch_of(traits.device))
    with serving.PARSING:
        module = serving.module_of(document)
    checks.check_tensors(module.interface, given, SPEC_KEYS)  # a wrong call is not worth a compilation
    serving.record(document.path, document.text)
    return replace(loader.load_target(Target(module), spec=document.text), spec_keys=SPEC_KEYS)


@torch.library.custom_op("fmhagen::attend", mutates_args=())
def _attend_op(
    tensors: list[Tensor],
    keys: str,
    *,
    scale: float | None = None,
    left: int | None = None,
    right: int | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    score: str | None = None,
    decode: bool | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The kernel is chosen when the graph runs, so one graph serves every length, and any process can run it."""
    given = ops.by_key(tensors, keys)
    options = Options(left, right, align, softcap, score, decode, num_splits, return_lse)
    results: tuple[Tensor, Tensor] = ops.padded(CALLS.recall(prepare, given, options)(given, scale), 2)
    return results


@_attend_op.register_fake
def _(tensors: list[Tensor], keys: str, *, return_lse: bool = False, **options: Any) -> Any:
    """No spec is derived here, as that would fix sizes which the graph leaves open."""
    given = ops.by_key(tensors, keys)
    q, (*batch, seq, heads, _) = given["q"], given["q"].shape
    lse = [q.new_empty((*batch, heads, seq), dtype=torch.float32)] * return_lse
    return ops.padded([q.new_empty((*batch, seq, heads, given["v"].shape[-1])), *lse], 2)
