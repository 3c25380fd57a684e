"""What windows, sinks, scores and ragged batches cost, and how fast decode reads its cache.

Each study times variants of one spec in turn, and compares the first with the rest.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass

COPY = "copy"  # a device-to-device copy, counting the bytes read and written


@dataclass(frozen=True)
class Variant:
    keys: str = ""  # the spec's lines beyond arch, dtype and head_dim
    ragged: tuple[int, ...] = ()


@dataclass(frozen=True)
class Study:
    label: str
    head_dim: int
    seq: int
    batch: int
    heads: tuple[int, int]
    variants: Mapping[str, Variant]
    decode: bool = False  # then torch's backends and a copy compete too, all from CUDA graphs

    def spec(self, variant: str) -> str:
        return f"arch: sm_90a\ndtype: bf16\nhead_dim: {self.head_dim}\n{self.variants[variant].keys}\n"


def _ragged_lengths() -> tuple[int, ...]:
    """Sixteen lengths spread evenly from 100 to 8,000, shuffled. They have about as many tokens as 16 x 4k."""
    return tuple(random.Random(0).sample([100 + index * 7900 // 15 for index in range(16)], 16))


def _cost(label: str, keys: str, head_dim: int = 128, seq: int = 4096, base: str = "mask: causal") -> Study:
    heads = 2048 // head_dim
    variants = {"with": Variant(keys), "without": Variant(base)}
    return Study(label, head_dim, seq, 2**15 // seq, (heads, heads), variants)


def _ragged(mask: str) -> Study:
    variants = {"with": Variant(f"mask: {mask}\nbatch: varlen", _ragged_lengths()), "without": Variant(f"mask: {mask}")}
    label = f"ragged batch of 100 to 8,000 against 4k, d128 {'causal' if mask == 'causal' else 'full'}"
    return Study(label, 128, 4096, 16, (16, 16), variants)


def _decode(batch: int, heads_q: int, heads_kv: int, head_dim: int, seq: int) -> Study:
    variants = {
        "padded": Variant("decode: true\ncache: padded"),
        "pages of 16": Variant("decode: true\ncache: paged\ntiler: {page: 16}"),
    }
    label = f"decode, batch {batch}, {heads_q}/{heads_kv} heads, d{head_dim}, {seq // 1024}k"
    return Study(label, head_dim, seq, batch, (heads_q, heads_kv), variants, decode=True)


_ALIBI = "softmax: {score: score - slope * (q_pos - k_pos), parameters: [slope]}"

WINDOW = _cost("window of 1k against causal, d128 16k", "mask: {left: 1023, right: 0}", seq=16384)

STUDIES = [
    _decode(1, 32, 8, 128, 32768),
    _decode(32, 32, 8, 128, 8192),
    _decode(8, 16, 8, 256, 8192),
    _decode(16, 32, 4, 512, 8192),
    WINDOW,
    _cost("sink, d64 causal 4k", "mask: causal\nsoftmax: {sink: true}", head_dim=64),
    _cost("softcap, d128 causal 4k", "mask: causal\nsoftmax: {softcap: 30}"),
    _cost("ALiBi, d128 causal 4k", f"mask: causal\n{_ALIBI}"),
    _ragged("causal"),
    _ragged("none"),
]
BACKWARD_STUDIES = [WINDOW]
