"""Hopper with a tile of 16 rows: eight warps share out the keys of each step, and widen them in registers."""

from dataclasses import dataclass

from ...model.allocator import Request, allocate, place, round_up
from ...model.attention import THIN_ROWS, Attention, too_much_for_thin
from ...model.hardware import SMEM, SWIZZLE_ALIGN, WARPGROUP_WARPS
from ...model.rules import choose, computes_in_fp16, rescale_threshold
from ...model.warps import Channel, Party, Role, barrier_requests
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec
from ..dealing import board_request, dealing_channels
from ..hopper.rules import MAX_KV_STAGES, ForwardPlan, check_head_dims, cluster_size, refuse_blackwell_keys

PART_COLUMNS = 128  # of O, that a warp holds at most
PIECE_COLUMNS = 16  # that one MMA covers

LOAD = Role("load", 0, WARPGROUP_WARPS, 56, "loads, and a warp that deals the tiles")
ATTEND = Role("attend", LOAD.end_warp, 8, 224, "Q K', softmax and P V on keys of its own, and then the merge")


@dataclass(frozen=True, kw_only=True)
class Sm90ThinPlan(ForwardPlan):
    @property
    def parts(self) -> int:
        return _parts(self.attention)

    @property
    def teams(self) -> int:
        return ATTEND.warps // self.parts

    @property
    def qk_columns(self) -> int:
        return round_up(self.attention.head_dim_qk, self.parts * PIECE_COLUMNS)

    @property
    def pv_columns(self) -> int:
        return round_up(self.attention.head_dim_v, self.parts * PIECE_COLUMNS)

    @property
    def widens_in_smem(self) -> bool:
        return False

    @property
    def words(self) -> dict[str, int]:
        return _words(self.attention)


def plan_thin(spec: Spec, attention: Attention) -> Sm90ThinPlan:
    refuse_blackwell_keys(spec)
    check_head_dims(attention)
    if cause := too_much_for_thin(spec):
        message = f"a tile of {THIN_ROWS} rows {cause}"
        raise Refusal(("tiler", "q"), message, fixes=[Fix(("tiler",), {"q": None})])
    where, teams = f"with {THIN_ROWS} rows at this head_dim", ATTEND.warps // _parts(attention)
    is_light = attention.head_dim_qk + attention.head_dim_v <= PART_COLUMNS
    keys = [32 * teams, 16 * teams] if is_light or teams < ATTEND.warps else [16 * teams, 32 * teams]
    keys = [each for each in keys if each % (attention.page or 1) == 0]
    tile_kv = choose(("tiler", "kv"), spec.tiler.kv, keys, where)[0]
    slots = 2 - attention.v_is_k
    depths = range(MAX_KV_STAGES, 1, -slots)
    fitting = [n for n in depths if place(SMEM, _requests(attention, tile_kv, n)).fits]
    stages = choose(("smem", "kv", "stages"), spec.smem.kv.stages, fitting, where)[0]
    in_fp16 = computes_in_fp16(spec, q_in_registers=True)
    return Sm90ThinPlan(
        attention=attention,
        tile_q=THIN_ROWS,
        tile_kv=tile_kv,
        tile_v=attention.head_dim_v,
        q_source="rmem",
        p_source="rmem",
        rescale_threshold=rescale_threshold(spec, in_fp16),
        in_fp16=in_fp16,
        cluster=cluster_size(spec, attention, wanted=1),
        roles=(LOAD, ATTEND),
        channels=_channels(attention, stages),
        smem=allocate(SMEM, _requests(attention, tile_kv, stages), attention.arch),
    )


def _parts(attention: Attention) -> int:
    """The warps among which a head's columns are shared out."""
    return next((parts for parts in (1, 2) if attention.widest_head <= parts * PART_COLUMNS), 4)


def _words(attention: Attention) -> dict[str, int]:
    """The 16-bit columns that a row of each tile takes in SMEM."""
    a = attention
    sizes = {"q": a.depth_q, "k": a.head_dim_qk // 2, "v": a.head_dim_v // 2}
    return {name: round_up(size, a.element.swizzle_columns) for name, size in sizes.items()}


def _channels(attention: Attention, stages: int) -> tuple[Channel, ...]:
    one, warps = Party(LOAD, "role"), Party(ATTEND, "warp")
    dealing = dealing_channels(attention, LOAD, 3 - attention.v_is_k + ATTEND.warps, cluster=1)
    return *dealing, Channel("q", 1, one, warps), Channel("kv", stages, one, warps)


def _requests(attention: Attention, tile_kv: int, stages: int) -> list[Request]:
    key, words, rows = ("smem", "kv"), _words(attention), THIN_ROWS // 2
    return [
        board_request(attention),
        *barrier_requests(_channels(attention, stages)),
        Request("statistics", 4 * 2 * rows, key, ATTEND.warps, align=16),
        Request("trays", 4 * rows * PART_COLUMNS, key, ATTEND.warps, align=16),
        Request("q", 2 * THIN_ROWS * words["q"], key, align=SWIZZLE_ALIGN),
        Request("kv", 2 * tile_kv * max(words["k"], words["v"]), key, stages, SWIZZLE_ALIGN),
    ]
