"""The one rule for which calls may skip the custom op, whose dispatch takes longer than a whole launch.

It lists what is harmless, so whatever a later torch adds goes through the op.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fmhagen.runtime.call.tensors import Tensors

_keys_of, _keys_of_thread = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _bits(*names: str) -> int:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(torch._C.DispatchKey, name))
    return int(keys.raw_repr())


# Each comes without the keys of autograd in inference mode.
_QUIET_THREAD = {_bits("BackendSelect"), _bits("BackendSelect", "ADInplaceOrView")}
_PLAIN_TENSOR = {
    _bits(backend, *autocast, *autograd)
    for backend, autocast in (("CUDA", ["AutocastCUDA"]), ("CPU", ["AutocastCPU"]), ("Meta", []))
    for autograd in ([], ["ADInplaceOrView", f"Autograd{backend}"])
}


def is_direct(given: Tensors) -> bool:
    """Whether the tensors are plain, and no tracer, dispatch mode or transform is active. Every call pays for it."""
    if torch.compiler.is_compiling() or has_forward_mode() or _keys_of_thread().raw_repr() not in _QUIET_THREAD:
        return False
    for tensor in given.values():  # noqa: SIM110  (a generator is slower)
        if not is_plain(tensor) and isinstance(tensor, Tensor):  # the checks refuse whatever is no tensor
            return False
    return True


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are what its memory holds, with nothing that torch must do first."""
    return type(tensor) in _PLAIN_TYPES and _keys_of(tensor).raw_repr() in _PLAIN_TENSOR


def has_forward_mode() -> bool:
    return forward_ad._current_level >= 0
