"""Hopper up to head_dim 256: one load warp, and teams of one warpgroup that each attend 64 rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from ..errors import Fix, Refusal
from ..spec import Spec
from .allocator import Request, allocate, place, round_up
from .hardware import ELEMENT_BYTES, MMA_K, MMA_MAX_N, SMEM, SWIZZLE_ALIGN, SWIZZLE_COLUMNS, WARPGROUP_WARPS
from .model import Attention, Plan
from .rules import choose, read_attention, rescale_threshold
from .sm90_rules import TEAM_ROWS, cluster_size, refuse_blackwell_keys
from .sm90_wide import plan_wide
from .warps import Channel, Party, Role, barrier_requests

# Registers of a load thread and of a team's thread, by the number of teams. Together they are what the launch gets.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160), 4: (32, 112)}
SPARE_REGISTERS = 32  # that a team needs beside its operands; ptxas keeps the first 24 free of wgmma operands
MAX_KV_STAGES = 16


@dataclass(frozen=True, kw_only=True)
class Sm90Plan(Plan):
    family = "sm90"

    x: dict = field(default_factory=dict)

    @property
    def teams(self) -> int:
        return self.tile_q // TEAM_ROWS

    @property
    def moves_registers(self) -> bool:
        return self.teams > 1

    @property
    def depth_qk(self) -> int:
        return round_up(self.attention.head_dim_qk, MMA_K)

    @property
    def padded_p(self) -> int:
        return round_up(self.tile_kv, SWIZZLE_COLUMNS)

    @property
    def staged(self) -> bool:
        """Whether O leaves through SMEM and TMA, and not straight from registers."""
        return "o" in self.smem

    @property
    def prefetches_q(self) -> bool:
        a = self.attention
        return self.q_source == "smem" and not (a.ragged_keys or a.decode) and self.x.get("prefetch", 1)

    @property
    def tiles_end_aligned(self) -> bool:
        return self.attention.triangular and not self.attention.varlen and self.teams * self.cluster > 1

    @property
    def idle_steps(self) -> int:
        """How many steps a team may sit out: those past its diagonal, as far as the ring reaches from its last V."""
        a = self.attention
        if a.mask.right is None or a.decode or self.teams == 1 or not self.x.get("skip", 1):
            return 0
        past_diagonal = -(-(self.cluster * self.tile_q - TEAM_ROWS) // self.tile_kv)
        return min(past_diagonal, (self.channel("kv").stages - 2) // (1 if a.v_is_k else 2))


def plan_sm90(spec: Spec) -> Plan:
    a = read_attention(spec)
    refuse_blackwell_keys(spec)
    if a.head_dim_v > 256:
        return plan_wide(spec, a)
    tq, tkv = spec.tiler.q or 128, spec.tiler.kv or 64
    teams, stages, cluster = tq // 64, spec.smem.kv.stages or 4, spec.schedule.cluster or 1
    p = spec.operands.p or "rmem"
    lr, ar = REGISTERS[teams]
    load, attend = Role("load", 0, 4, lr, "TMA"), Role("attend", 4, 4 * teams, ar, "all")
    channels = (
        Channel("q", max(teams, 2), Party(load, "role"), Party(attend, "warp", teams=teams)),
        Channel("kv", stages, Party(load, "role"), Party(attend, "warp", ctas=cluster)),
    )
    requests = [Request("q", 128 * a.padded_qk, ("tiler", "q"), max(teams, 2), 1024)]
    if p == "smem":
        requests.append(Request("p", 128 * round_up(tkv, 64), ("operands", "p"), teams, 1024))
    if spec.x.get("staged"):
        requests.append(Request("o", 32 * spec.x["staged"], ("operands", "p"), 4 * teams, 1024))
    requests.append(Request("kv", 2 * tkv * max(a.padded_qk, a.padded_v), ("smem", "kv"), stages, 1024))
    smem = allocate(SMEM, [*requests, *barrier_requests(channels)], a.arch)
    return Sm90Plan(attention=a, tile_q=tq, tile_kv=tkv, tile_v=a.head_dim_v, q_source=spec.operands.q or "smem", p_source=p,
        rescale_threshold=rescale_threshold(spec), cluster=cluster, roles=(load, attend), channels=channels, smem=smem, x=spec.x)
