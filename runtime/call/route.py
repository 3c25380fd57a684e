"""The one rule for which calls may skip the custom op, whose dispatch takes longer than a whole launch.

The thread must be quiet and the tensors plain. It lists what is harmless, so whatever a later torch adds goes
through the op.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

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


def is_quiet() -> bool:
    """Whether no tracer, dispatch mode or transform is active."""
    return not is_compiling() and forward_ad._current_level < 0 and _keys_of_thread().raw_repr() in _QUIET_THREAD


def are_plain(given: Tensors) -> bool:
    """Whether their values are what their memory holds. Whatever is no tensor is left for the checks to refuse."""
    tensors = (each for each in given.values() if isinstance(each, Tensor))
    return all(type(each) in _PLAIN_TYPES and _keys_of(each).raw_repr() in _PLAIN_TENSOR for each in tensors)


def has_forward_mode() -> bool:
    return forward_ad._current_level >= 0
