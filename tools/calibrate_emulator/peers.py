"""The peers' kernels that the emulator is calibrated on, and what each must compute."""

import importlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PERSISTENT_CTAS = 4  # so that each takes several tiles
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Peer:
    shows: str
    front_end: Callable[["Peer", Sequence[Tensor]], Sequence[Tensor]]
    head_dim: int
    causal: bool = True
    dtype: torch.dtype = torch.bfloat16
    seq_q: int = 300
    seq_k: int = 777
    heads: tuple[int, int] = (3, 3)
    head_dim_v: int | None = None  # of a V that is the front of K
    warps: int = 16

    @property
    def is_backward(self) -> bool:
        return self.front_end is fa4_backward

    @property
    def is_fp8(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def scale(self) -> float:
        return math.log(2) if self.is_fp8 else self.head_dim**-0.5

    def shapes(self) -> list[tuple[int, ...]]:
        """Of Q, K and any V."""
        q, k = (2, self.seq_q, self.heads[0], self.head_dim), (2, self.seq_k, self.heads[1], self.head_dim)
        return [q, k] if self.head_dim_v else [q, k, k]

    def inputs(self, device: str) -> list[Tensor]:
        """An FP8 kernel rounds P to FP8. So its logits in base 2 are small integers, which makes that exact."""
        q, k, *v = (torch.randn(shape, device=device) for shape in self.shapes())
        if self.is_fp8:
            q, k = (q * (torch.rand_like(q) < 4 / self.head_dim)).round(), k.round()
        return [each.to(self.dtype) for each in (q, k, *v)]

    def problem(self, device: str) -> tuple[list[Tensor], list[Tensor]]:
        """The front end's inputs, and its results in float64."""
        inputs = self.inputs(device)
        leaves = [each.double().requires_grad_() for each in inputs]
        q, k, v, *_ = (*leaves, leaves[1][..., : self.head_dim_v])
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * self.scale
        seen = torch.ones(self.seq_q, self.seq_k, dtype=torch.bool, device=device)
        scores = scores.masked_fill(~seen.tril(self.seq_k - self.seq_q), -torch.inf) if self.causal else scores
        out = (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)
        if not self.is_backward:
            return inputs, [out.detach()]
        d_out = torch.randn(out.shape, dtype=self.dtype, device=device)
        given = [out.detach().to(self.dtype), d_out, scores.detach().logsumexp(-1).float()]
        return inputs + given, list(torch.autograd.grad(out, leaves, d_out.double()))

    def fake_inputs(self) -> list[Tensor]:
        shapes = self.shapes() + self.shapes()[:1] * 2 * self.is_backward
        lse = [torch.empty(2, self.heads[0], self.seq_q, device="cuda")] * self.is_backward
        return [torch.empty(shape, dtype=self.dtype, device="cuda") for shape in shapes] + lse


def _launching(module: Any, scheduler: Any) -> Any:
    """The front end then calls its kernels on fake tensors too, and does not ask a GPU for its SMs."""
    module.is_fake_mode = lambda: False
    scheduler.get_grid_shape = staticmethod(lambda *_, **__: (PERSISTENT_CTAS, 1, 1))
    return module


def _fa4() -> Any:
    interface, schedulers = map(
        importlib.import_module, ("flash_attn.cute.interface", "flash_attn.cute.tile_scheduler")
    )
    return _launching(interface, schedulers.StaticPersistentTileScheduler)


def fa4_forward(peer: Peer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return [_fa4()._flash_attn_fwd(*inputs, softmax_scale=peer.scale, causal=peer.causal, return_lse=True)[0]]


def fa4_backward(peer: Peer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return list(_fa4()._flash_attn_bwd(*inputs, causal=peer.causal)[:3])


def fa4_latent(peer: Peer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    os.environ["FLASH_ATTENTION_MLA_1CTA"] = "1"
    width = peer.head_dim_v or 0
    (qv, q), (v, k) = (each.split([width, peer.head_dim - width], -1) for each in inputs)
    return [_fa4()._flash_attn_fwd(q, k, v, qv=qv, softmax_scale=peer.scale, return_lse=True)[0]]


def ffpa_forward(peer: Peer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    from benchmarks.compile_peer import ffpa_module

    module = ffpa_module("_ffpa_fwd_sm100")
    defaults = [None] * 9  # which the DSL's wrapper would fill in
    module._call_with_tvm_ffi_current_stream = lambda kernel, *arguments, **_: kernel(*arguments, *defaults)
    _launching(module, importlib.import_module("ffpa_attn.cute.utils.tile_scheduler").Sm100FmhaStaticTileScheduler)
    return [module._ffpa_attn_forward_sm100(*inputs, causal=peer.causal, return_lse=True)[0]]


# FlashAttention-4 picks the widest swizzle that divides a row.
PEERS = {
    "fa4_d128": Peer("the 128-byte swizzle", fa4_forward, 128),
    "fa4_d64": Peer("fp16", fa4_forward, 64, dtype=torch.float16),
    "fa4_d96": Peer("the 64-byte swizzle", fa4_forward, 96),
    "fa4_d80": Peer("the 32-byte swizzle", fa4_forward, 80),
    "fa4_pair": Peer("a pair with 128 rows a CTA", fa4_forward, 128, causal=False, seq_q=1100, seq_k=4100),
    "fa4_backward_d64": Peer("a transposed A; sums by TMA", fa4_backward, 64),
    "fa4_backward_d128": Peer("a pair with 128 and with 64 rows a CTA", fa4_backward, 128),
    "fa4_latent": Peer(
        "64 rows on one CTA; tcgen05.cp", fa4_latent, 576, False, seq_q=3, heads=(64, 1), head_dim_v=512, warps=12
    ),
    "ffpa_d512": Peer("a pair with 64 rows a CTA", ffpa_forward, 512, warps=12),
    "fa4_e4m3_d128": Peer("FP8 from SMEM and TMEM; a transposed B of bytes", fa4_forward, 128, dtype=E4M3),
    "fa4_e5m2_d64": Peer("e5m2; the 64-byte swizzle", fa4_forward, 64, dtype=E5M2),
    "fa4_e4m3_d96": Peer("FP8 with the 32-byte swizzle", fa4_forward, 96, dtype=E4M3),
    "fa4_e4m3_pair": Peer("FP8 on a pair", fa4_forward, 128, False, E4M3, seq_q=1100, seq_k=4100),
    "fa4_e4m3_latent": Peer(
        "FP8 with 64 rows on one CTA", fa4_latent, 576, False, E4M3, seq_q=3, heads=(64, 1), head_dim_v=512, warps=12
    ),
}
