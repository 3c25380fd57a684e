"""A loaded kernel: check the tensors, allocate the results, launch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from fmhagen.runtime import tensors
from fmhagen.runtime.module import Interface
from fmhagen.runtime.partial import Partial

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | Partial

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
_WITHOUT_KEYS = {"lse": -math.inf, "row_max": -math.inf, "row_sum": 0.0}


@dataclass(frozen=True, eq=False)
class Kernel:
    """Attention as one spec describes it. Calling it is the public interface; the fields serve verification."""

    name: str
    interface: Interface = field(repr=False)
    launch: Callable[..., None] = field(repr=False)  # takes the interface's tensors, the scale and the SM count
    sm_counts: Mapping[torch.device, int] = field(repr=False)  # of each device that can run it
    emulated: bool = False
    allocate: Callable[..., torch.Tensor] = field(default=torch.empty, repr=False)  # quickest with `size=` by name

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor | None = None,
        *,
        scale: float | None = None,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """softmax(scale * q @ k.T) @ v on (batch, seq, heads, dim) tensors, queued on torch's current stream.

        `scale` defaults to 1 / sqrt(q's head dim). With `return_lse` the result is (out, lse), where lse is
        (batch, heads, seq) in fp32. A kernel with `normalize: false` returns a Partial.
        """
        interface = self.interface
        device = self._device_of(q)
        tensors.check_inputs(interface, q, k, v)
        scale = interface.head_dim_qk**-0.5 if scale is None else _checked_scale(scale)
        if return_lse and "lse" not in interface.tensors:
            cause = "has `lse: false`" if interface.normalized else "returns a Partial, whose LSE fmhagen.merge gives"
            raise ValueError(f"return_lse cannot be used: {self.name} {cause}")

        inputs = {"q": q, "k": k} if v is None or interface.v_is_k else {"q": q, "k": k, "v": v}
        batch, seq_q, heads, _ = q.shape
        shape = (batch, seq_q, heads, interface.head_dim_v)
        dtype = q.dtype if interface.normalized else torch.float32
        if out is None:
            out = written = self.allocate(size=shape, dtype=dtype, device=device)
        else:
            tensors.check_tensor("out", out, dtype, interface.head_dim_v, device)
            written = tensors.check_out(out, shape, inputs)
        per_row = (batch, heads, seq_q)
        rows = [self.allocate(size=per_row, dtype=torch.float32, device=device) for _ in interface.statistics]

        if q.numel() and k.numel():
            self.launch(*map(tensors.addressable, inputs.values()), written, *rows, scale, self.sm_counts[device])
        else:  # TMA cannot describe an empty tensor
            out.zero_()
            for name, statistic in zip(interface.statistics, rows, strict=True):
                statistic.fill_(_WITHOUT_KEYS[name])

        if not interface.normalized:
            return Partial(out, *rows)
        return (out, rows[0]) if return_lse else out

    def limited_to(self, sm_count: int) -> Self:
        """The same kernel on at most `sm_count` CTAs, so that small inputs give each CTA many tiles."""
        return replace(self, sm_counts={device: min(count, sm_count) for device, count in self.sm_counts.items()})

    def _device_of(self, q: object) -> torch.device:
        if not isinstance(q, torch.Tensor):
            raise TypeError(f"q must be a torch.Tensor, not {type(q).__name__}")
        device = q.device
        if device not in self.sm_counts:
            raise ValueError(f"q is on {device}, and {self.name} runs on {' or '.join(map(str, self.sm_counts))}")
        return device


def _checked_scale(scale: float) -> float:
    # Reading a tensor's value would wait for the GPU.
    if isinstance(scale, torch.Tensor | str) or not hasattr(scale, "__float__"):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if not abs(scale) <= _LARGEST_FLOAT32:
        raise ValueError(f"scale is {scale}, and must be finite in fp32")
    return float(scale)
