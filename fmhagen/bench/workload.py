"""A shape to time attention on: its inputs, its arithmetic, and the check that a contender computes it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fmhagen.runtime.kernel import Kernel
from fmhagen.runtime.module import Interface, Mask
from fmhagen.runtime.partial import Partial, merge
from fmhagen.runtime.tensors import DTYPES
from fmhagen.verify.judge import Expected
from fmhagen.verify.trial import Inputs

# The usual grid holds these constant, so that every shape moves the same amount of data.
TOKENS = 2**15
MODEL_WIDTH = 2048

Attention = Callable[[], torch.Tensor | Partial]


@dataclass(frozen=True)
class Workload:
    """Self-attention: as many keys as queries."""

    interface: Interface
    seq: int
    batch: int
    heads_q: int
    heads_kv: int

    @classmethod
    def of(cls, interface: Interface, seq: int, batch: int | None = None, heads: tuple[int, int] | None = None) -> Self:
        usual_heads = max(1, MODEL_WIDTH // interface.head_dim_v)
        return cls(interface, seq, batch or max(1, TOKENS // seq), *(heads or (usual_heads, usual_heads)))

    def __str__(self) -> str:
        return f"batch {self.batch}, seq {self.seq}, heads {self.heads_q}/{self.heads_kv}"

    @property
    def scale(self) -> float:
        return float(self.interface.head_dim_qk**-0.5)

    @property
    def flops(self) -> float:
        """Both products over the visible band, whose area is half the square when causal."""
        mask, seq = self.interface.mask, self.seq
        below = 0 if mask.left is None else max(0, seq - mask.left - 1)
        above = 0 if mask.right is None else max(0, seq - mask.right)
        scores = self.batch * self.heads_q * (seq**2 - below**2 / 2 - above**2 / 2)
        return 2 * scores * (self.interface.head_dim_qk + self.interface.head_dim_v)

    def inputs(self, device: torch.device) -> Inputs:
        """Random values: on zeros a GPU draws less power and runs faster than it ever will in use."""
        interface, generator = self.interface, torch.Generator(device).manual_seed(0)

        def random(heads: int, dim: int) -> torch.Tensor:
            shape = (self.batch, self.seq, heads, dim)
            return torch.randn(shape, generator=generator, dtype=DTYPES[interface.dtype], device=device)

        q, k = random(self.heads_q, interface.head_dim_qk), random(self.heads_kv, interface.head_dim_qk)
        v = k[..., : interface.head_dim_v] if interface.v_is_k else random(self.heads_kv, interface.head_dim_v)
        return Inputs(q, k, v)

    def checker(self, inputs: Inputs) -> Callable[[Attention], list[str]]:
        """Judges contenders on the first head of the first sequence and the last head of the last."""

        def corners(tensor: torch.Tensor) -> torch.Tensor:
            return torch.stack([tensor[0, :, :1], tensor[-1, :, -1:]])

        q, k, v = map(corners, inputs)
        expected = Expected.of(q, k, v, self.interface.mask, self.scale)

        def misses(contender: Attention) -> list[str]:
            result = contender()
            return list(expected.misses(corners(merge([result])[0] if isinstance(result, Partial) else result)))

        return misses


def ours(kernel: Kernel, inputs: Inputs) -> Attention:
    return lambda: kernel(*inputs)  # type: ignore[return-value]  # without return_lse there is no tuple


def sdpa(backend: SDPBackend, inputs: Inputs, mask: Mask) -> Attention | None:
    """One of torch's fused backends, or None if it does not take this problem."""
    if mask.left is not None or mask.right not in (None, 0):
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    causal, grouped = mask.right == 0, q.shape[1] != k.shape[1]

    def call() -> torch.Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    with warnings.catch_warnings(action="ignore"):  # a refusal comes with a warning for each other backend
        try:
            call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None
    return call
