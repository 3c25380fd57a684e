"""What every plan has, whatever its kernel family."""

from dataclasses import dataclass
from typing import ClassVar

from ..spec import expressions
from ..spec.schema import Arch, DType, Mask
from .allocator import MemoryMap, round_up
from .hardware import SWIZZLE_COLUMNS
from .warps import Channel, Role


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What a kernel computes, as opposed to how."""

    arch: Arch
    dtype: DType
    head_dim_qk: int
    head_dim_v: int
    mask: Mask
    v_is_k: bool
    normalize: bool
    lse: bool
    sink: bool
    softcap: float | None
    score: expressions.Expression | None
    parameters: tuple[str, ...]
    varlen: bool
    cache: str
    page: int | None  # rows of one copy from a paged cache
    decode: bool

    @property
    def masked(self) -> bool:
        return self.mask.left is not None or self.mask.right is not None

    @property
    def triangular(self) -> bool:
        """Whether later Q tiles see ever more keys, so that the order of tiles decides the balance."""
        return self.mask.left is None and self.mask.right is not None and not self.decode

    @property
    def adjusts_scores(self) -> bool:
        return self.softcap is not None or self.score is not None

    @property
    def score_names(self) -> frozenset[str]:
        return frozenset(() if self.score is None else expressions.names(self.score))

    @property
    def ragged_keys(self) -> bool:
        """Whether sequences have key counts of their own, so that rows past the last key may hold anything."""
        return self.varlen or self.cache != "dense"

    @property
    def tiled_output(self) -> bool:
        """Whether a tile of O is a box of a 16-bit tensor, which TMA can store."""
        return self.normalize and not (self.decode or self.varlen)

    @property
    def padded_qk(self) -> int:
        """Columns of a Q or K tile in SMEM. TMA fills those past the head with zeros."""
        return round_up(self.head_dim_qk, SWIZZLE_COLUMNS)

    @property
    def padded_v(self) -> int:
        return round_up(self.head_dim_v, SWIZZLE_COLUMNS)

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("q", "k") if self.v_is_k else ("q", "k", "v")

    @property
    def per_head(self) -> tuple[str, ...]:
        """The inputs with one number for each query head."""
        return (*["sinks"] * self.sink, *(f"parameter_{name}" for name in self.parameters))

    @property
    def lengths(self) -> tuple[str, ...]:
        """The inputs that say where each sequence is."""
        keys = {"dense": ["cu_seqlens_k"] * self.varlen, "padded": ["seqlens_k"], "paged": ["seqlens_k", "page_table"]}
        return (*["cu_seqlens_q"] * self.varlen, *keys[self.cache])

    @property
    def workspaces(self) -> tuple[str, ...]:
        return (*["order"] * self.varlen, *["splits"] * self.decode)

    @property
    def work_tensors(self) -> tuple[str, ...]:
        """The tensors from which a launch divides its work."""
        return ("q", "k", *self.lengths, *self.workspaces)

    @property
    def row_outputs(self) -> tuple[str, ...]:
        """The outputs with one number for each query."""
        if not self.normalize:
            return ("row_max", "row_sum")
        return ("lse",) if self.lse else ()

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out", *self.row_outputs)

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*self.inputs, *self.per_head, *self.lengths, *self.outputs, *self.workspaces)


@dataclass(frozen=True, kw_only=True)
class Plan:
    family: ClassVar[str]  # the folder of its templates

    attention: Attention
    tile_q: int
    tile_kv: int
    tile_v: int
    q_source: str
    p_source: str
    rescale_threshold: float
    polynomial_exp2: float = 0.0
    cluster: int = 1
    roles: tuple[Role, ...]
    channels: tuple[Channel, ...]
    smem: MemoryMap
    tmem: MemoryMap | None = None

    @property
    def threads(self) -> int:
        return sum(role.threads for role in self.roles)

    @property
    def tmem_allocated(self) -> int:
        """Columns that the kernel asks for: a power of two, 32 at least."""
        return max(32, 1 << (self.tmem.used - 1).bit_length()) if self.tmem else 0

    def role(self, name: str) -> Role:
        return {role.name: role for role in self.roles}[name]

    def channel(self, name: str) -> Channel:
        return {channel.name: channel for channel in self.channels}[name]
