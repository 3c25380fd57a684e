"""What is timed, described without its tensors. All is in bf16."""

from dataclasses import dataclass
from typing import Literal

from benchmarks.grid import GEMM

RAGGED = "ragged"
FLEX = "Flex"
BACKENDS = ("cuDNN", "efficient")  # of torch's fused ones, flash takes no mask

MODEL_WIDTH = 2048
CHUNK, IMAGE, WINDOW, SINK_KEYS = 2048, 256, 1024, 4

# Whether the call is causal, and its condition.
CONDITIONS = {
    "documents": (True, "doc[q_pos] == doc[k_pos]"),
    "prefix": (False, "k_pos <= q_pos or prefix[k_pos]"),
    "images": (False, "k_pos <= q_pos or block[q_pos] == block[k_pos] and block[q_pos] >= 0"),
    "chunks": (True, f"q_pos // {CHUNK} == k_pos // {CHUNK}"),
    "sinks": (True, f"k_pos < {SINK_KEYS} or q_pos - k_pos < {WINDOW}"),
}


@dataclass(frozen=True)
class Row:
    """One problem. `pattern` is a key of CONDITIONS, a kind of `attn_mask`, or "chosen"."""

    label: str
    pattern: str
    peers: tuple[str, ...]
    batch: int
    seq: int
    head_dim: int
    tensor: Literal["bool", "additive"] | None = None
    document: int = 1400  # the mean length. They are from half of that to one and a half times
    queries: int | None = None  # if not `seq`
    chosen: int = 2048
    page: int | None = None
    heads: int | None = None  # if not those of the usual width

    @property
    def heads_q(self) -> int:
        return self.heads or MODEL_WIDTH // self.head_dim

    @property
    def head_dim_v(self) -> int:
        return min(self.head_dim, 512)

    @property
    def directions(self) -> tuple[str, ...]:
        return ("forward",) if self.page else ("forward", "backward")

    @property
    def team(self) -> str:
        """Rows of a team share a process. Each compilation of Flex has its own."""
        return self.label if FLEX in self.peers else f"{self.peers} {self.head_dim}"


def _packed(tokens: int, document: int) -> Row:
    label = f"{tokens // 1024}k tokens, documents of about {document}"
    return Row(label, "documents", (RAGGED,), 1, tokens, 128, document=document)


def _conditioned(pattern: str, head_dim: int) -> Row:
    return Row(f"{pattern}, d{head_dim}", pattern, (FLEX,), 4, 8192, head_dim)


def _masked(pattern: str, tensor: Literal["bool", "additive"], head_dim: int) -> Row:
    return Row(f"{pattern}, {tensor}, d{head_dim}", pattern, BACKENDS, 4, 4096, head_dim, tensor)


def _chosen(head_dim: int, paged: bool) -> Row:
    label = f"{'paged decode' if paged else 'prefill'}, {'512 with a sink' if head_dim == 512 else '576/512'}"
    if paged:
        return Row(label, "chosen", (GEMM,), 128, 8192, head_dim, queries=1, page=64, heads=64)
    return Row(label, "chosen", (GEMM,), 1, 16384, head_dim, queries=4096, heads=64)


_MASKS: list[tuple[str, Literal["bool", "additive"]]] = [
    *((pattern, "bool") for pattern in ("causal documents", "key padding", "random")),
    *((pattern, "additive") for pattern in ("causal documents", "key padding", "random", "dense bias")),
]

SECTIONS = {
    "packed": [*(_packed(2**15, document) for document in (512, 2048, 8192)), _packed(2**17, 8192)],
    "where": [
        *(_conditioned(each, dim) for each in ("documents", "prefix", "images", "chunks") for dim in (128, 256)),
        _conditioned("sinks", 128),
    ],
    "indices": [_chosen(head_dim, paged) for paged in (False, True) for head_dim in (512, 576)],
    "attn_mask": [_masked(*mask, head_dim) for head_dim in (128, 64, 256) for mask in _MASKS],
}
