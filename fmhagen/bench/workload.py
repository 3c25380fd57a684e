"""A shape to time attention on: its inputs, its arithmetic, and the check that a contender computes it."""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fmhagen.bench.gradients import ExpectedGradients, forward_of
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.call.tensors import DTYPES, Tensors
from fmhagen.runtime.interface import Interface, Mask
from fmhagen.runtime.partial import Partial, merge
from fmhagen.verify import reference
from fmhagen.verify.inputs import Inputs, keywords, lay_out
from fmhagen.verify.judge import Expected
from fmhagen.verify.quantised import scales_of_heads
from fmhagen.verify.random_masks import RandomMasks
from fmhagen.verify.visibility import chooses_keys

# The usual grid holds these constant, so that every shape moves the same amount of data.
TOKENS = 2**15
MODEL_WIDTH = 2048
CHOSEN = 2048  # indices of a query
MASK_BLOCK = 256  # the side of a random mask's blocks, which must not favour one kernel's tiles

BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}

Attention = Callable[[], torch.Tensor | Partial]
Backward = Callable[[], Tensors]  # gives each gradient by the key of its input


@dataclass(frozen=True)
class Workload:
    """Self-attention over `seq` tokens, or for a decode kernel one query against that many keys."""

    interface: Interface
    seq: int
    batch: int
    heads_q: int
    heads_kv: int
    ragged: Sequence[int] = ()  # each sequence's own length, if they differ

    @classmethod
    def of(cls, interface: Interface, seq: int, batch: int | None = None, heads: tuple[int, int] | None = None) -> Self:
        usual_heads = max(1, MODEL_WIDTH // interface.head_dim_v)
        return cls(interface, seq, batch or max(1, TOKENS // seq), *(heads or (usual_heads, usual_heads)))

    def __str__(self) -> str:
        return f"batch {self.batch}, seq {self.seq}, heads {self.heads_q}/{self.heads_kv}"

    @property
    def lengths(self) -> Sequence[int]:
        return self.ragged or [self.seq] * self.batch

    @property
    def decodes(self) -> bool:
        """A kernel with indices serves prefill too. It counts as a decode kernel if it reads a cache."""
        interface = self.interface
        return interface.decode and not (chooses_keys(interface) and interface.cache == "dense")

    def work(self, inputs: Inputs) -> float:
        """`cache_bytes` or `flops`, less all that the inputs' masks hide."""
        interface = self.interface
        if not (interface.patterned or chooses_keys(interface)):
            return self.cache_bytes if self.decodes else self.flops
        if self.decodes:
            seen = reference.Sight(inputs, interface).pairs()[:, :, 0].expand(-1, self.heads_q, -1)
            return self._key_bytes * int(torch.unflatten(seen, 1, (self.heads_kv, -1)).any(2).sum())
        return self._pair_flops * visible_pairs(inputs, interface)

    @property
    def flops(self) -> float:
        """Of self-attention: each product over the visible band, whose area is half the square when causal."""
        mask = self.interface.mask

        def area(seq: int) -> float:
            below = 0 if mask.left is None else max(0, seq - mask.left - 1)
            above = 0 if mask.right is None else max(0, seq - mask.right)
            return seq**2 - below**2 / 2 - above**2 / 2

        return self._pair_flops * self.heads_q * sum(map(area, self.lengths))

    @property
    def cache_bytes(self) -> int:
        """Of a decode step: the keys and values that the one query sees."""
        reach = self.interface.mask.open_side
        keys = sum(length if reach is None else min(length, reach + 1) for length in self.lengths)
        return self._key_bytes * keys * self.heads_kv

    @property
    def _pair_flops(self) -> int:
        """The forward has two products. The backward makes the scores again, and then dP, dQ, dK and dV."""
        qk, v = self.interface.head_dim_qk, self.interface.head_dim_v
        return 2 * (qk + v if self.interface.direction == "forward" else 3 * qk + 2 * v)

    @property
    def _key_bytes(self) -> int:
        interface = self.interface
        columns = interface.head_dim_qk + (0 if interface.v_is_k else interface.head_dim_v)
        return columns * DTYPES[interface.arguments["k"].dtype].itemsize

    def inputs(self, device: torch.device) -> Inputs:
        """Random values: on zeros a GPU draws less power and runs faster than it ever will in use."""
        rows = [1] * self.batch if self.decodes else self.lengths
        generator = torch.Generator(device).manual_seed(0)
        interface = forward_of(self.interface).model_copy(update={"tile_q": MASK_BLOCK, "tile_kv": MASK_BLOCK})
        heads = self.heads_q, self.heads_kv
        inputs = Inputs.random(interface, generator, rows, self.lengths, heads)
        inputs = inputs.having(**scales_of_heads(interface, heads, device))
        if not chooses_keys(interface):
            return inputs
        masks = RandomMasks(interface, generator, inputs.row_counts, inputs.key_counts, self.heads_q)
        return inputs.having(indices=masks.indices_in_band(min(CHOSEN, self.seq)))

    def backward_inputs(self, inputs: Inputs, forward: Kernel | None = None) -> Tensors:
        """What a backward kernel is given. Without a forward kernel, the slower reference makes `out` and `lse`."""
        interface = self.interface
        arguments = lay_out(inputs, interface, spare=0)
        given = {interface.keys[name]: t[0] if interface.arguments[name].packed else t for name, t in arguments.items()}
        if interface.pointwise:
            d_out = inputs.q.new_empty((*given["q"].shape[:-1], interface.head_dim_v))
            return given | {"d_out": d_out.normal_(generator=torch.Generator(d_out.device).manual_seed(1))}
        if forward:
            passed = keywords(lay_out(inputs, forward.interface, spare=0), forward.interface)
            out, lse = cast(tuple[torch.Tensor, torch.Tensor], forward(**passed, return_lse=True))
        else:
            results = reference.attention(inputs, interface, interface.head_dim_qk**-0.5, torch.float32)
            out, lse = (tensor[0] if interface.varlen else tensor for tensor in results)
        out = out.to(inputs.q.dtype)
        d_out = torch.empty_like(out).normal_(generator=torch.Generator(out.device).manual_seed(1))
        return given | {"out": out, "lse": lse.contiguous(), "d_out": d_out}

    def checker(self, inputs: Inputs) -> Callable[[Attention], list[str]]:
        """Judges contenders on the first head of the first sequence and the last head of the last."""
        corners = inputs.sequence(0).head(0), inputs.sequence(-1).head(self.heads_q - 1)
        first, last = (Expected.of(corner, self.interface) for corner in corners)

        def misses(contender: Attention) -> list[str]:
            result = contender()
            out = merge([result])[0] if isinstance(result, Partial) else result
            head, tail = (out[0], out[-1]) if out.dim() == 4 else (out, out)
            head, tail = head[None, : first.out.shape[1], :1], tail[None, -last.out.shape[1] :, -1:]
            return [*first.misses(head), *last.misses(tail)]

        return misses

    def backward_checker(self, inputs: Inputs, given: Tensors) -> Callable[[Backward], list[str]]:
        """Judges dQ, dK and dV on the first KV head of the first sequence and the last KV head of the last."""
        corners = [ExpectedGradients.of(inputs, self.interface, given["d_out"], end) for end in (0, -1)]

        def misses(contender: Backward) -> list[str]:
            gradients = contender()
            return [miss for corner in corners for miss in corner.misses(gradients)]

        return misses


def visible_pairs(inputs: Inputs, interface: Interface) -> int:
    """Of a query head's row and a key that it sees. A key that is listed twice counts twice."""
    sight, total = reference.Sight(inputs, interface), inputs.q.new_zeros((), dtype=torch.int64)
    for batches, rows in itertools.product(*reference.blocks_of(inputs, 8 * reference.BLOCK_ELEMENTS)):
        where = sight.of(batches, rows)
        seen = where.seen & sight.exists(batches, rows)
        total += (seen if where.listings is None else seen * where.listings).sum() * (
            inputs.q.shape[2] // seen.shape[1]
        )
    return int(total)


def ours(kernel: Kernel, inputs: Inputs) -> Attention:
    passed = keywords(lay_out(inputs, kernel.interface, spare=0), kernel.interface)
    return cast(Attention, functools.partial(kernel, **passed))


def backward_of(kernel: BackwardKernel, given: Tensors, deterministic: bool = False) -> Backward:
    """The whole backward pass, allocation included. `given` comes from `Workload.backward_inputs`."""
    return functools.partial(kernel.call, given, None, deterministic)


def torch_backwards(interface: Interface, inputs: Inputs, d_out: torch.Tensor) -> dict[str, Backward]:
    """The backward passes of `torch_backends`."""
    if not is_plain(interface, inputs):
        return {}
    d_out = d_out.view(*inputs.q.shape[:3], -1)
    calls = {name: sdpa_backward(backend, inputs, interface.mask, d_out) for name, backend in BACKENDS.items()}
    return {name: call for name, call in calls.items() if call}


def torch_backends(interface: Interface, inputs: Inputs) -> dict[str, Attention]:
    """Those of torch's fused backends that compute what the interface describes."""
    if not is_plain(interface, inputs):
        return {}
    calls = {name: sdpa(backend, inputs, interface.mask) for name, backend in BACKENDS.items()}
    return {name: call for name, call in calls.items() if call}


def is_plain(interface: Interface, inputs: Inputs) -> bool:
    changed = interface.softcap or interface.score or interface.where or interface.pointwise or interface.kv_dtype
    return not (inputs.others or changed or inputs.keys)


def sdpa_backward(backend: SDPBackend, inputs: Inputs, mask: Mask, d_out: torch.Tensor) -> Backward | None:
    """The backward pass of one call of `sdpa`, or None if the backend does not take this problem."""
    q, k, v = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        if not (forward := sdpa(backend, Inputs(q, k, v), mask)):
            return None
        out = cast(torch.Tensor, forward())

    def call() -> Tensors:
        return dict(zip("qkv", torch.autograd.grad(out, leaves, d_out, retain_graph=True), strict=True))

    return call if _runs(call) else None


def sdpa(backend: SDPBackend, inputs: Inputs, mask: Mask) -> Attention | None:
    """One of torch's fused backends, or None if it does not take this problem."""
    if mask.left is not None or mask.right not in (None, 0):
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    # Torch's causal mask is top-left. Under a bottom-right one, a single query sees every key.
    causal = mask.right == 0 and (q.shape[2] > 1 or mask.align == "top_left")
    grouped = q.shape[1] != k.shape[1]

    def call() -> torch.Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    return call if _runs(call) else None


def _runs(call: Callable[[], object]) -> bool:
    with warnings.catch_warnings(action="ignore"):  # a refusal comes with a warning for each other backend
        try:
            call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
    return True
