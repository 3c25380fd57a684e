"""fmhagen as one of torch's implementations of flash attention: switching it on, and off again."""

import functools
import warnings

import torch
from torch.nn.attention import register_flash_attention_impl

from fmhagen.integrations import aten_flash, aten_sdpa

_NAME = "fmhagen"
_SDPA = "scaled_dot_product_attention"
_DEVICE = "cuda"
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"  # below this key, torch.func takes no autograd.Function


def register_torch() -> None:
    """Let `torch.nn.attention.activate_flash_attention_impl("fmhagen")` put our kernels under torch's attention."""
    register_flash_attention_impl(_NAME, register_fn=_Active)


class _Active:
    """Our entries in torch's dispatcher, which hide its own until `remove`."""

    def __init__(self) -> None:
        backend = _DEVICE.upper()
        entries = {(name, backend): op for name, op in aten_flash.OPS.items() if hasattr(torch.ops.aten, name)}
        for key, hidden in (("CompositeImplicitAutograd", backend), (_TRANSFORMS, _TRANSFORMS)):
            torchs = torch.library.get_kernel(f"aten::{_SDPA}", hidden)
            entries[_SDPA, key] = functools.partial(aten_sdpa.choose, _DEVICE, torchs)
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for (name, key), function in entries.items():
                self._library.impl(name, torch.compiler.disable(function), key, with_keyset=name == _SDPA)
        _forget_graphs(torch.compiler.config.cache_key_tag + _NAME)

    def remove(self) -> None:
        self._library._destroy()
        _forget_graphs(torch.compiler.config.cache_key_tag.removesuffix(_NAME))


def _forget_graphs(tag: str) -> None:
    """A compiled graph keeps the backend that it was traced with, and neither its guards nor its key on disk tell."""
    torch.compiler.config.cache_key_tag = tag
    torch.compiler.reset()
