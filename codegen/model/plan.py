"""What every plan has, whatever its kernel family."""

from dataclasses import dataclass

from .allocator import MemoryMap
from .arguments import Argument
from .attention import Attention
from .warps import Channel, Role


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One launch. A small kernel has nothing to plan: its template, in emit/templates/kernels, says it all."""

    name: str
    scratch: tuple[Argument, ...] = ()  # that this kernel is the first to write
    sizes: tuple[tuple[str, str], ...] = ()  # of scratch: arithmetic over the inputs' dimensions and earlier sizes


@dataclass(frozen=True, kw_only=True)
class Plan(Kernel):
    """A kernel with tiles, warp roles and memory maps."""

    name: str = "kernel"
    attention: Attention
    tile_q: int
    tile_kv: int
    tile_v: int
    q_source: str
    p_source: str
    rescale_threshold: float
    in_fp16: bool = False  # see `rules.computes_in_fp16`
    polynomial_exp2: float = 0.0
    cluster: int = 1
    cta_group: int = 1  # those of a cluster that work on one MMA
    roles: tuple[Role, ...]
    channels: tuple[Channel, ...]
    smem: MemoryMap
    tmem: MemoryMap | None = None

    @property
    def threads(self) -> int:
        return sum(role.threads for role in self.roles)

    @property
    def v_slices(self) -> int:
        return -(-self.attention.head_dim_v // self.tile_v)

    @property
    def qk_columns(self) -> int:
        """Those that Q K' runs over, with any padding."""
        return self.attention.depth_qk

    @property
    def pv_columns(self) -> int:
        """Those that P V makes, with any padding."""
        return self.tile_v

    @property
    def loads_v(self) -> bool:
        return not self.attention.v_is_k

    @property
    def fp8_qk(self) -> bool:
        """Whether Q K' runs on the FP8 tensor cores. A product that does not has its FP8 operands widened."""
        return False

    @property
    def fp8_pv(self) -> bool:
        """Whether P V does too."""
        return False

    @property
    def operand_dtype(self) -> str:
        """That of the MMAs' operands that are not FP8."""
        return "fp16" if self.in_fp16 else self.attention.dtype

    @property
    def converts_q(self) -> bool:
        return self.in_fp16 and not self.attention.q_dtype

    @property
    def widens_in_smem(self) -> bool:
        return bool(self.attention.kv_dtype)

    @property
    def scales_rows(self) -> bool:
        """Whether the rows of a tile may be of heads with different scales."""
        return bool(self.attention.q_dtype) and self.attention.splits_keys

    @property
    def tiles_end_aligned(self) -> bool:
        """Whether a sequence's first Q tile is the one that is not full."""
        return False

    @property
    def deals_teams(self) -> bool:
        """Whether a tile takes only as many teams as it has rows for."""
        return False

    @property
    def gathers(self) -> bool:
        """Whether some tiles arrive by cp.async."""
        return self.attention.page == 1 or self.attention.mask.indices

    @property
    def thread_keys(self) -> int:
        """The run of a step's keys among which a thread has its scores."""
        return self.tile_kv

    @property
    def listed_blocks(self) -> int:
        """The parts of a Q tile's rows for which a list tells apart what each step needs."""
        return 1

    @property
    def stages_bias(self) -> bool:
        """Whether a bias comes through SMEM, a step ahead, and not straight into registers."""
        return False

    @property
    def hardware_tanh(self) -> bool:
        """Whether the softcap can do with the GPU's own tanh."""
        return False

    @property
    def starts_early(self) -> bool:
        """Whether it sets up while the stream's previous kernel still runs: a programmatic dependent launch."""
        return self.attention.decode or self.attention.order != "static"

    @property
    def memories(self) -> dict[str, MemoryMap]:
        return {layout.memory.name: layout for layout in (self.tmem, self.smem) if layout}

    @property
    def tmem_allocated(self) -> int:
        """Columns that the kernel asks for: a power of two, 32 at least."""
        return max(32, 1 << (self.tmem.used - 1).bit_length()) if self.tmem else 0

    def role(self, name: str) -> Role:
        return {role.name: role for role in self.roles}[name]

    def channel(self, name: str) -> Channel:
        return {channel.name: channel for channel in self.channels}[name]

    def reader(self, channel: Channel) -> Role:
        """Mostly the role that frees a slot. But an S with P inside is read by P's producer, and freed later."""
        guests = [region.name for region in self.tmem.regions if region.reuses == channel.name] if self.tmem else []
        is_freed_later = guests and channel.consumer.role == channel.producer.role
        return self.channel(guests[0]).producer.role if is_freed_later else channel.consumer.role
