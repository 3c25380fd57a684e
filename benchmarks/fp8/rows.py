"""The rows of each section, and who competes in them."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.grid import CUDNN
from benchmarks.masks.rows import FLEX
from benchmarks.workloads.case import Case, Group
from benchmarks.workloads.sections import MIXED, K

BF16, CACHE, E5M2, FP16, THROUGHOUT = "bf16", "e4m3 cache", "e5m2 cache", "e4m3 cache, fp16 q", "e4m3 throughout"
PEERS = (CUDNN, FLEX)  # FlashAttention-4 takes FP8 only on Blackwell
CACHE_BYTES = 2**29  # in FP8
DECODES = 64

Values = Literal["normal", "outliers", "V of mean 1"]


@dataclass(frozen=True)
class Row:
    label: str
    case: Case
    ours: tuple[str, ...] = (BF16, CACHE)
    padded: bool = False  # whether a dense cache comes with its lengths
    values: Values | None = None  # of a row whose errors are measured in place of its times

    @property
    def has_peers(self) -> bool:
        return THROUGHOUT in self.ours

    @property
    def team(self) -> str:
        """Rows of a team share a process. Each shape that the peers compile for has its own."""
        return str(self.case) if self.has_peers else "no peers"


def _decodes(name: str, heads: tuple[int, int], head_dim: int, v_in_k: int | None = None) -> list[Row]:
    keys = -(-CACHE_BYTES // (DECODES * K * heads[1] * head_dim * (1 if v_in_k else 2))) * K
    dense = Case((Group(DECODES, 1, keys),), "dense", heads, head_dim, v_in_k=v_in_k)
    label = f"{name}, {heads[0]}/{heads[1]} heads, {keys // K}k"
    return [
        Row(f"{label}, dense", dense),
        Row(f"{label}, padded", dense, padded=True),
        Row(f"{label}, paged", replace(dense, layout="paged"), (BF16, CACHE, *[E5M2, FP16] * (head_dim == 128))),
    ]


_PROMPTS, _CHUNK = Case((Group(2, 4 * K, 4 * K),)), Case((Group(1, 2 * K, 16 * K),))
_WIDE = replace(_PROMPTS, heads=(16, 4), head_dim=256)


def _throughout(head_dim: int, causal: bool, tokens: int) -> Row:
    heads = 2048 // head_dim
    case = Case((Group(32 * K // tokens, tokens, tokens),), "dense", (heads, heads), head_dim, causal)
    return Row(f"d{head_dim}, {'causal' if causal else 'full'}, {tokens // K}k", case, (BF16, THROUGHOUT))


def _errors(head_dim: int, values: Values, keys: int) -> Row:
    """There are tiles enough to fill the GPU, so that no kernel shortens its sums by splitting the keys."""
    case = Case((Group(1, K, keys),), "dense", (16, 16), head_dim, causal=False)
    return Row(f"d{head_dim}, {values}, {keys // K}k keys", case, (BF16, CACHE, E5M2, THROUGHOUT), values=values)


_VALUES: tuple[Values, ...] = ("normal", "outliers", "V of mean 1")
SECTIONS = {
    "decode": [
        *_decodes("d64", (32, 8), 64),
        *_decodes("d128", (32, 8), 128),
        *_decodes("d256", (16, 4), 256),
        *_decodes("d512", (16, 2), 512),
        *_decodes("MLA", (16, 1), 576, 512),
        _decodes("MLA", (128, 1), 576, 512)[-1],
    ],
    "prefill": [
        Row("d64, paged, two prompts of 4k", replace(_PROMPTS, head_dim=64)),
        Row("d128, dense, two prompts of 4k", replace(_PROMPTS, layout="dense")),
        Row("d128, paged, two prompts of 4k", _PROMPTS),
        Row("d128, paged, a chunk of 2k at 16k", _CHUNK),
        Row("d128, paged, a prompt of 512 and 63 decodes at 4k", MIXED),
        Row("d256, paged, two prompts of 4k", _WIDE),
        Row("d256, paged, a chunk of 2k at 16k", replace(_WIDE, groups=_CHUNK.groups)),
        Row("d512, paged, two prompts of 4k", replace(_WIDE, head_dim=512)),
    ],
    "throughout": list(itertools.starmap(_throughout, itertools.product((128, 256), (False, True), (4 * K, 16 * K)))),
    "errors": list(itertools.starmap(_errors, itertools.product((128, 256), _VALUES, (K, 128 * K)))),
}
