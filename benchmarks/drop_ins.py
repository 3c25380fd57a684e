"""Time dropout beside torch's backends, and the functions of `fmhagen.flash_attn` beside `attention`.

For a GPU host with no compiler, run it with `--meta` under FMHAGEN_RECORD, and compile the specs that it writes.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmhagen
from fmhagen import flash_attn
from fmhagen.bench import timing

DROPOUT_P = 0.1
TOKENS, WIDTH = 32768, 2048  # of a batch, and heads times head_dim
CACHE_BYTES = 2**29
QUICK = timing.Method(rounds=3, burst_seconds=0.015, rest_seconds=0.02)
CLOSE = timing.Method(rounds=10, burst_seconds=0.01, rest_seconds=0.02)  # for differences of a percent

Contenders = dict[str, timing.Contender]


class Row(NamedTuple):
    label: str
    contenders: Contenders  # the first is the one that the others are held against
    method: timing.Method


def random(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def dropout_rows(device: str) -> Iterator[Row]:
    def on(backend: SDPBackend) -> Callable[..., Tensor]:
        return sdpa_kernel(backend)(torch.nn.functional.scaled_dot_product_attention)

    ours: Callable[..., Tensor] = fmhagen.scaled_dot_product_attention
    ways = {"fmhagen": (ours, DROPOUT_P), "No dropout": (ours, 0.0)}
    if device != "meta":
        ways |= {"Torch's flash": (on(SDPBackend.FLASH_ATTENTION), DROPOUT_P)}
        ways |= {"cuDNN": (on(SDPBackend.CUDNN_ATTENTION), DROPOUT_P)}
    for dim, (seq, causal) in itertools.product((64, 128, 256), ((512, False), (4096, True), (16384, False))):
        *inputs, d_out = (random(device, TOKENS // seq, seq, WIDTH // dim, dim).transpose(1, 2) for _ in range(4))
        leaves = [each.requires_grad_() for each in inputs]
        forward: Contenders = {n: functools.partial(f, *leaves, None, p, causal) for n, (f, p) in ways.items()}
        backward: Contenders = {
            name: functools.partial(torch.autograd.grad, call(), leaves, d_out, retain_graph=True)
            for name, call in forward.items()
        }
        label = f"d{dim}, {seq:,}{', causal' * causal}"
        yield from (Row(f"{label}, forward", forward, QUICK), Row(f"{label}, backward", backward, QUICK))


def call_rows(device: str) -> Iterator[Row]:
    """In eager mode, so that the host's time counts."""

    def row(label: str, own: timing.Contender, theirs: timing.Contender) -> Row:
        return Row(label, {"`attention`": own, "`flash_attn`": theirs}, CLOSE)

    for batch, seq in ((1, 128), (8, 4096)):
        q, k, v = (random(device, batch, seq, heads, 128) for heads in (32, 8, 8))
        own = functools.partial(fmhagen.attention, q, k, v, causal=True)
        yield row(f"{batch} x {seq:,}", own, functools.partial(flash_attn.flash_attn_func, q, k, v, causal=True))

    packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    starts = torch.arange(0, 8 * 4096 + 1, 2048, device=device).int()
    own = functools.partial(fmhagen.attention, *packed, cu_seqlens_q=starts, cu_seqlens_k=starts, causal=True)
    theirs = functools.partial(flash_attn.flash_attn_varlen_func, *packed, starts, starts, 2048, 2048, causal=True)
    yield row("Ragged, 16 x 2,048", own, theirs)

    q, k, v, lengths = q[:, :1].repeat(4, 1, 1, 1), k.repeat(4, 1, 1, 1), v.repeat(4, 1, 1, 1), starts[2].repeat(32)
    for batch, seq in ((1, 128), (32, 4096)):
        step, used = (q[:batch], k[:batch], v[:batch]), lengths[:batch].clamp(max=seq)
        own = functools.partial(fmhagen.attention, *step, seqlens_k=used, causal=True)
        theirs = functools.partial(flash_attn.flash_attn_with_kvcache, *step, cache_seqlens=used, causal=True)
        yield row(f"Decode, {batch} x {seq:,}", own, theirs)


def append_rows(device: str) -> Iterator[Row]:
    """One token for each sequence, with 32/8 heads at head_dim 128, and as many keys in both contenders."""
    tokens = CACHE_BYTES // (2 * 8 * 128 * 2)
    for batch, page in ((4, 0), (32, 0), (32, 256), (128, 16)):
        seq = tokens // batch
        q, k, v = (random(device, batch, 1, heads, 128) for heads in (32, 8, 8))
        k_cache, v_cache = (random(device, tokens // (page or seq), page or seq, 8, 128) for _ in "kv")
        table = torch.randperm(tokens // page, device=device).int().view(batch, -1) if page else None
        step = functools.partial(
            flash_attn.flash_attn_with_kvcache, q, k_cache, v_cache, block_table=table, causal=True
        )
        lengths, angles = torch.full((batch,), seq, dtype=torch.int32, device=device), random(device, seq, 64)
        contenders: Contenders = {
            "Reading": functools.partial(step, cache_seqlens=lengths),
            "With append and rotary": functools.partial(step, k, v, angles.cos(), angles.sin(), lengths - 1),
        }
        label = f"{batch} x {seq:,}" + f", pages of {page}" * bool(page)
        yield Row(label, contenders, CLOSE)


SECTIONS = {"dropout": dropout_rows, "calls": call_rows, "append": append_rows}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drop_ins", description=__doc__)
    parser.add_argument("--only", choices=SECTIONS)
    parser.add_argument("--meta", action="store_true", help="make each call on meta tensors, and time nothing")
    args = parser.parse_args(argv)
    for section in [args.only] if args.only else SECTIONS:
        for index, (label, contenders, method) in enumerate(SECTIONS[section]("meta" if args.meta else "cuda")):
            for call in contenders.values():
                call()
            if args.meta:
                continue
            if index == 0:
                print(f"\nMicroseconds on {torch.cuda.get_device_name()}\n")
                print(f"| | {' | '.join(contenders)} |\n|---|{'--:|' * len(contenders)}")
            first, *others = timing.compare(contenders, method).values()
            cells = [f"{first * 1e6:,.1f}", *(f"{each * 1e6:,.1f} ({each / first:.3f})" for each in others)]
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
