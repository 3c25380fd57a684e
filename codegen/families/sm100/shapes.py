"""The tiles and MMAs that a Blackwell kernel may have for a spec, the most wanted first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...model.allocator import round_up
from ...model.attention import FP8_COLUMNS, Attention
from ...model.hardware import MMA_MAX_N, TMEM_LANES
from ...model.rules import choose, refuse_if_set
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec
from ..pattern import MASK_KEYS

HALF_ROWS = TMEM_LANES // 2
WS_COLUMNS = (256, 128, 64)  # what one CTA's MMA of 64 rows can have
SLOT_ELEMENTS = 128 * 128  # with 64 rows, K and V are cut into parts of up to so many
_WIDENED_KEYS = 64  # a slot may hold half of a tile, and four warps each widen eight rows at a time


@dataclass(frozen=True)
class Shape:
    """The sizes that both memories depend on."""

    attention: Attention
    ctas: int  # on one MMA
    tile_q: int  # of each
    tile_kv: int
    tile_v: int
    q_source: str
    p_source: str
    shared_slots: int = 0  # where one load serves as K and V, the fewest that the ring may have

    @property
    def rows(self) -> int:
        """Those that a CTA has of one MMA."""
        return min(self.tile_q, TMEM_LANES)

    @property
    def teams(self) -> int:
        return self.tile_q // self.rows

    @property
    def row_threads(self) -> int:
        return TMEM_LANES // self.rows

    @property
    def pv_mma_columns(self) -> int:
        """Those of one MMA. With 64 rows, P V may take several. Each CTA's share starts at a multiple of 16 bytes."""
        if self.row_threads == 1 or self.ctas == 2:
            mmas = -(-self.tile_v // MMA_MAX_N) if self.row_threads == 2 else 1
            return round_up(-(-self.tile_v // mmas), FP8_COLUMNS * self.ctas if self.attention.kv_dtype else 16)
        even = [columns for columns in WS_COLUMNS if self.attention.padded_v % columns == 0]
        return next(columns for columns in even if self.shared_slots or columns * self.tile_kv <= SLOT_ELEMENTS)

    @property
    def pv_mmas(self) -> int:
        return -(-self.tile_v // self.pv_mma_columns)

    @property
    def o_columns(self) -> int:
        """In TMEM."""
        return self.pv_mmas * round_up(self.pv_mma_columns, self.attention.element.swizzle_columns) // self.row_threads

    @property
    def p_parts(self) -> int:
        """Two, unless they would share SMEM rows, where the emulator cannot check the proxy fence of each."""
        step = self.attention.element.swizzle_columns if self.p_source == "smem" else self.attention.element.mma_depth
        return 2 if self.row_threads == 1 and self.tile_kv % (2 * step) == 0 else 1


def shapes(spec: Spec, attention: Attention) -> Iterator[Shape]:
    q_source = choose(("operands", "q"), spec.operands.q, ["smem", "tmem"], f"on {spec.arch}")[0]
    for tile_q in _heights(spec, attention):
        where = f"with a Q tile of {tile_q} rows"
        folded = tile_q == HALF_ROWS
        p_source = choose(("operands", "p"), spec.operands.p, ["smem"] if folded else ["tmem", "smem"], where)[0]
        if folded:
            choose(("operands", "q"), spec.operands.q, ["smem"], where)
        if p_source == "smem":
            refuse_if_set(("tmem", "p"), spec.tmem.regions.get("p"), "P is in SMEM")
        tile_v, ctas = _tile_v(spec, attention, folded), _ctas(spec, attention, tile_q)
        if attention.planned and tile_v < attention.head_dim_v:
            fixes = [Fix(("tiler",), {"q": HALF_ROWS, "v": None}), Fix(("tiler",), {"v": None})]
            message = f"a planned order takes V whole, and {where} this one is in slices of {tile_v} columns"
            raise Refusal(("schedule", "order"), message, fixes=fixes)
        tiles_kv = _tiles_kv(spec, attention, ctas, folded)
        if attention.v_is_k and not attention.q_dtype and ctas == 1 and tile_v == attention.head_dim_v:
            # With fewer than three slots Q K' cannot go ahead of P V, which a pinned layout counts on.
            for slots in [3] if _is_pinned(spec) else [3, 2]:
                yield from (Shape(attention, 1, tile_q, kv, tile_v, q_source, p_source, slots) for kv in tiles_kv)
        yield Shape(attention, ctas, tile_q, tiles_kv[0], tile_v, q_source, p_source)


def _is_pinned(spec: Spec) -> bool:
    """Whether it lays out one CTA with MMAs of 128 rows, which is what these keys mean unless others say more."""
    keys = (spec.tiler.q, spec.tiler.kv, spec.tiler.v, spec.operands.q, spec.operands.p, spec.smem.kv.stages)
    says_more = spec.schedule.cta_group is not None or spec.tiler.q == HALF_ROWS
    return any((*keys, spec.schedule.cluster, spec.tmem.regions)) and not says_more


def _widens_k(attention: Attention) -> bool:
    return bool(attention.kv_dtype and not attention.q_dtype)


def _heights(spec: Spec, attention: Attention) -> Sequence[int]:
    """Two Q tiles hide each other's softmax, if both have room for an O and the ring keeps room to load ahead."""
    if spec.tiler.q is not None:
        return choose(("tiler", "q"), spec.tiler.q, [2 * TMEM_LANES, TMEM_LANES, HALF_ROWS], f"on {spec.arch}")
    width = _tile_v(spec, attention, folded=False)
    may_fold = not _is_pinned(spec) and "tmem" not in (spec.operands.q, spec.operands.p) and spec.tiler.v is None
    if may_fold and (attention.decode or attention.head_dim_v > MMA_MAX_N):
        return [HALF_ROWS]
    if attention.splits_keys:  # seldom has the rows to fill two
        return [TMEM_LANES]
    if _widens_k(attention):  # two would leave no registers for a warpgroup to do that
        return [TMEM_LANES]
    return [2 * TMEM_LANES, TMEM_LANES] if width <= 128 and attention.padded_qk <= 192 else [TMEM_LANES]


def _ctas(spec: Spec, attention: Attention, tile_q: int) -> int:
    """A pair halves each CTA's work on K and V. In 16 bits, FlashAttention-4 and FFPA use one where this does."""
    key, asked = ("schedule", "cta_group"), spec.schedule.cta_group
    if spec.schedule.cluster == 2 and asked is None:
        message = f"`schedule.cluster` must be 1 on {spec.arch}, where `cta_group` pairs CTAs"
        raise Refusal(("schedule", "cluster"), message, fixes=[Fix(("schedule",), {"cluster": None, "cta_group": 2})])
    if attention.splits_keys:
        allowed, where = [1], "with decode, a planned order or `mask.indices`"
    elif spec.operands.q == "tmem":
        allowed, where = [1], "with Q in TMEM"
    else:
        is_wide = attention.head_dim_v > 192 and (tile_q == HALF_ROWS or attention.head_dim_v <= MMA_MAX_N)
        is_plain = not (attention.masked or attention.listed or attention.ragged_keys)
        is_usual = is_plain and attention.padded_v == 128 and attention.padded_qk in (128, 192)
        pays = is_wide or is_usual or _widens_k(attention)
        is_open = not (_is_pinned(spec) or attention.v_is_k or spec.schedule.cluster == 1)
        allowed, where = [2, 1] if pays and is_open else [1, 2], f"on {spec.arch}"
    ctas = choose(key, asked, allowed, where)[0]
    choose(("schedule", "cluster"), spec.schedule.cluster, [ctas], f"with `cta_group: {ctas}`")
    return ctas


def _tiles_kv(spec: Spec, attention: Attention, ctas: int, folded: bool) -> Sequence[int]:
    key, asked = ("tiler", "kv"), spec.tiler.kv
    if asked is None:
        extras = attention.listed + (attention.softcap is not None) + (attention.score is not None)
        is_heavy = not folded and (attention.biased or extras > 1)
        return [128] if _is_pinned(spec) else [64] if is_heavy else [128, 64]  # 128 such scores a thread would spill
    if folded and ctas == 1:
        return choose(key, asked, WS_COLUMNS, "for one CTA with 64 rows")
    step, cause = 16, f"on {spec.arch}"
    if attention.kv_dtype:
        step, cause = _WIDENED_KEYS, "with FP8"
    elif attention.looks_up:
        step, cause = MASK_KEYS << folded, "with `where`, a mask tensor or `indices`"
    elif attention.page == 1 and ctas == 2:
        step, cause = 32, "for a pair that gathers pages"
    elif folded and attention.dropout:
        step, cause = 32, "with dropout in tiles of 64 rows"
    if asked % step or asked > MMA_MAX_N:
        nearest = dict.fromkeys(
            min(max(size, step), MMA_MAX_N) for size in (asked // step * step, round_up(asked, step))
        )
        message = f"`tiler.kv` must be a multiple of {step} up to {MMA_MAX_N} {cause}, not {asked}"
        raise Refusal(key, message, fixes=[Fix(("tiler",), {"kv": size}) for size in (*nearest, None)])
    return [asked]


def _tile_v(spec: Spec, attention: Attention, folded: bool) -> int:
    """V whole if O can be, and otherwise in the fewest slices, of even width."""
    whole, block = attention.head_dim_v, attention.element.swizzle_columns
    if folded:
        return choose(("tiler", "v"), spec.tiler.v, [whole], "with a Q tile of 64 rows, which holds all of O")[0]
    slices = -(-whole // MMA_MAX_N)
    default = whole if slices == 1 else round_up(-(-whole // slices), block)
    narrower = range(block, min(whole, MMA_MAX_N + 1), block)
    allowed = list(dict.fromkeys([default, *narrower, whole]))
    return choose(("tiler", "v"), spec.tiler.v, allowed, f"for a V of {whole} columns")[0]
