"""Hopper (provisional)."""

from dataclasses import dataclass, field

from ..spec import Spec
from .allocator import Request, allocate, round_up
from .hardware import SMEM
from .model import Plan
from .rules import read_attention, rescale_threshold
from .warps import Channel, Party, Role, barrier_requests


@dataclass(frozen=True, kw_only=True)
class Sm90Plan(Plan):
    family = "sm90"
    teams: int
    depth_qk: int
    padded_kv: int
    x: dict = field(default_factory=dict)


def plan_sm90(spec: Spec) -> Plan:
    a = read_attention(spec)
    tq, tkv = spec.tiler.q or 128, spec.tiler.kv or 128
    teams, stages, cluster = tq // 64, spec.smem.kv.stages or 4, spec.schedule.cluster or 1
    p = spec.operands.p or "rmem"
    lr, ar = {2: (24, 240), 3: (32, 160), 4: (24, 112)}[teams]
    load, attend = Role("load", 0, 4, lr, "TMA"), Role("attend", 4, 4 * teams, ar, "all")
    channels = (
        Channel("q", teams, Party(load, "role"), Party(attend, "warp", teams=teams)),
        Channel("kv", stages, Party(load, "role"), Party(attend, "warp", ctas=cluster)),
    )
    requests = [Request("q", 128 * a.padded_qk, ("tiler", "q"), teams, 1024)]
    if p == "smem":
        requests.append(Request("p", 128 * round_up(tkv, 64), ("operands", "p"), teams, 1024))
    if spec.x.get("staged"):
        requests.append(Request("o", 32 * a.padded_v, ("operands", "p"), 4 * teams, 1024))
    requests.append(Request("kv", 2 * tkv * max(a.padded_qk, a.padded_v), ("smem", "kv"), stages, 1024))
    smem = allocate(SMEM, [*requests, *barrier_requests(channels)], a.arch)
    return Sm90Plan(attention=a, tile_q=tq, tile_kv=tkv, tile_v=a.head_dim_v, q_source=spec.operands.q or "smem", p_source=p,
        rescale_threshold=rescale_threshold(spec), cluster=cluster, roles=(load, attend), channels=channels, smem=smem,
        teams=teams, depth_qk=round_up(a.head_dim_qk, 16), padded_kv=round_up(tkv, 64), x=spec.x)
