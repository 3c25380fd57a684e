"""The peers on a workload. FlashAttention-4 and FFPA are called through their own front ends, which compile them."""

import importlib
from collections.abc import Callable
from typing import Any

from torch.nn.attention import SDPBackend

from benchmarks.grid import CUDNN, FA4, FFPA
from fmhagen.bench.workload import is_plain, sdpa, sdpa_backward
from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.interface import Interface
from fmhagen.verify.inputs import Inputs

Call = Callable[[], Any]


def peers_for(interface: Interface, inputs: Inputs) -> tuple[str, ...]:
    """Those that compute the same, given dense K and V."""
    is_banded = interface.mask.left is not None or interface.mask.right not in (None, 0)
    if is_banded or not is_plain(interface, inputs) or interface.v_is_k:
        return ()
    return (CUDNN, FFPA) if interface.head_dim_qk > 256 else (FA4, CUDNN)


def call_of(peer: str, interface: Interface, inputs: Inputs, given: Tensors | None) -> Call | None:
    """The forward, or with what our backward is `given`, the backward. None if cuDNN does not take the problem."""
    if peer == CUDNN:
        backend, mask = SDPBackend.CUDNN_ATTENTION, interface.mask
        return sdpa_backward(backend, inputs, mask, given["d_out"]) if given else sdpa(backend, inputs, mask)
    function, options = _front_end(peer, is_backward=bool(given)), {"causal": interface.mask.right == 0}
    if given:
        results = (given[name] for name in ("out", "d_out", "lse"))
        arguments = (*inputs, *results)
        return lambda: dict(zip("qkv", function(*arguments, **options), strict=False))
    splits = {"num_splits": 0} if peer == FA4 and interface.decode else {}  # it then chooses them
    return lambda: function(*inputs, return_lse=True, **options, **splits)[0]


def _front_end(peer: str, is_backward: bool) -> Any:
    if peer == FA4:
        module = importlib.import_module("flash_attn.cute.interface")
        return module._flash_attn_bwd if is_backward else module._flash_attn_fwd
    from benchmarks.compile_peer import ffpa_module

    if is_backward:
        return ffpa_module("_ffpa_bwd_sm100")._ffpa_attn_backward_sm100
    return ffpa_module("_ffpa_fwd_sm100")._ffpa_attn_forward_sm100
