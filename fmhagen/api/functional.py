"""Attention with no spec to write: each call derives one from its arguments and its GPU."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fmhagen.api.derive import Traits, Window, band_of, document_of, traits_of
from fmhagen.codegen.check import plan_document
from fmhagen.loading import serving
from fmhagen.runtime import loader
from fmhagen.runtime.call import checks, ops
from fmhagen.runtime.call.kernel import Kernel, append_parameters, by_name
from fmhagen.runtime.call.memo import Memo
from fmhagen.runtime.store.target import Target

Call = Callable[[list[Any], float | None], Any]  # takes the tensors and the scale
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
    if ops.is_traced(q):
        left, right = band_of(causal, window)
        spec = {"left": left, "right": right, "align": align, "softcap": softcap, "score": score, "decode": decode}
        run = {"scale": scale, "num_splits": num_splits, "return_lse": return_lse, "parameters": parameters}
        lengths = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqlens_k": seqlens_k}
        op = torch.ops.fmhagen.attention
        return ops.call_op(op, q, k, v, sinks=sinks, page_table=page_table, **lengths, **spec, **run)
    return _launch(
        q, k, v, causal, window, align, scale, softcap, sinks, score, parameters,
        cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table, decode, num_splits, return_lse,
    )  # fmt: skip


def spec_for(q: Tensor, k: Tensor, v: Tensor, *, arch: str | None = None, **options: Any) -> str:
    """The YAML text of the spec that `attention(q, k, v, **options)` uses.

    The tensors may be on any device, `meta` included. `arch` defaults to that of q's GPU, or else of the current GPU.
    """
    _, cu_seqlens_k = options.pop("scale", None), options.pop("cu_seqlens_k", None)
    if unknown := options.keys() - (attention.__kwdefaults__ or {}).keys():
        raise TypeError(f"spec_for() got an unexpected keyword argument {min(unknown)!r}")
    if cu_seqlens_k is not None and options.get("cu_seqlens_q") is None:
        raise TypeError("cu_seqlens_k needs cu_seqlens_q")
    traits = traits_of(q, k, v, **options)
    if arch is None and not torch.cuda.is_available():
        raise ValueError("there is no GPU to take the architecture from: pass arch='sm_90a' or arch='sm_100a'")
    document = document_of(traits, arch or loader.arch_of(q.device if q.is_cuda else torch.device("cuda")))
    plan_document(document)
    return document.text


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: Window,
    align: str,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    score: str | None,
    parameters: Mapping[str, Tensor] | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqlens_k: Tensor | None,
    page_table: Tensor | None,
    decode: bool | None,
    num_splits: int | None,
    return_lse: bool,
) -> Any:
    """Every call comes through here, and passing by position is what keeps it quick."""
    passed = [q, k, v, None, sinks, cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table]
    names = () if parameters is None else append_parameters(passed, parameters)
    band = band_of(causal, window)
    call = CALLS.recall(prepare, passed, band, align, softcap, score, names, decode, num_splits, return_lse)
    return call(passed, scale)


def prepare(
    passed: list[Any],
    band: Window,
    align: str,
    softcap: float | None = None,
    score: str | None = None,
    parameters: tuple[str, ...] = (),
    decode: bool | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    heads_first: bool = False,
) -> Call:
    """Check a call whose tensors are passed as `Kernel.recipe` takes them, and find its kernel."""
    q, k, v, _, sinks, cu_seqlens_q, _, seqlens_k, page_table, *values = passed
    traits = traits_of(
        q, k, v, False, band, align, softcap, sinks, score, dict(zip(parameters, values, strict=True)),
        cu_seqlens_q, seqlens_k, page_table, decode, num_splits, return_lse,
    )  # fmt: skip
    kernel = _KERNELS.get(traits)
    if kernel is None:
        kernel = _KERNELS[traits] = _load(traits, by_name(passed, parameters))
    recipe = kernel.recipe(passed, parameters, return_lse, num_splits)
    return functools.partial(kernel.run, recipe.heads_first() if heads_first else recipe)


def forget_kernels() -> None:
    """The next call of each kind loads its kernel, as in a new process."""
    _KERNELS.clear()
    CALLS.clear()


def _load(traits: Traits, tensors: checks.Tensors) -> Kernel:
    document = document_of(traits, loader.arch_of(traits.device))
    with serving.PARSING:
        module = serving.module_of(document)
    checks.check_tensors(module.interface, tensors)  # a wrong call is not worth a compilation
    serving.record(document.path, document.text)
    return loader.load_target(Target(module), spec=document.text)


@torch.library.custom_op("fmhagen::attention", mutates_args=())
def _attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    parameters: list[Tensor],
    parameter_names: str,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    left: int | None = None,
    right: int | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    score: str | None = None,
    decode: bool | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> list[Tensor]:
    """The kernel is chosen when the graph runs, so one graph serves every length, and any process can run it."""
    result = _launch(
        q, k, v, False, (left, right), align, scale, softcap, sinks, score, ops.by_name(parameter_names, parameters),
        cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table, decode, num_splits, return_lse,
    )  # fmt: skip
    return ops.as_list(result)


@_attention_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any, return_lse: bool = False, **options: Any) -> list[Tensor]:
    return ops.empty_results(q, v.shape[-1], q.dtype, statistics=int(return_lse))
