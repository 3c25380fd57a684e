"""Where a Blackwell kernel keeps things: S, P and O in TMEM, and its operands in SMEM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...model.allocator import ALWAYS, Lifetime, MemoryMap, Request, allocate, place
from ...model.attention import Attention
from ...model.hardware import (
    MMA_MAX_N,
    SMEM,
    SWIZZLE_ALIGN,
    TMEM,
    WARP,
    WARPGROUP_WARPS,
)
from ...model.rules import choose
from ...model.warps import Channel, barrier_requests
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec, TmemRegion

ROWS = 128  # of one MMA: TMEM's lanes
TMEM_ALIGN = 32  # columns; the unit of allocation
_CELL_BYTES = 4
_MOST_KV_STAGES = 8  # by default

# A step's phases. The softmax has all of S in registers before it writes any P, and O lasts from step to step.
_QK, _READ_S, _WRITE_P, _PV = range(4)
_LIFETIMES = {"s": Lifetime(_QK, _READ_S), "p": Lifetime(_WRITE_P, _PV), "o": ALWAYS}


@dataclass(frozen=True)
class Shape:
    """The sizes that both memories depend on."""

    attention: Attention
    teams: int
    tile_kv: int
    o_columns: int
    p_source: str

    @property
    def p_parts(self) -> int:
        """Two, unless they would share SMEM rows, where the emulator cannot check the proxy fence of each."""
        return 1 if self.p_source == "smem" and self.tile_kv == self.attention.element.swizzle_columns else 2


@dataclass(frozen=True)
class Ring:
    """How K and V tiles are cut to pass through the ring. Both are cut along their MMA's inner dimension."""

    k_columns: int
    k_parts: int
    v_parts: int
    slot_bytes: int

    @property
    def in_parts(self) -> bool:
        return self.k_parts > 1


def ring_of(shape: Shape) -> Ring:
    """Whole tiles, unless K is so much wider than V that slots of its size would be few and half empty."""
    width, element = shape.attention.padded_qk, shape.attention.element
    if width <= max(128, shape.o_columns):
        return Ring(width, 1, 1, element.bytes * shape.tile_kv * max(width, shape.o_columns))
    v_share = shape.o_columns // shape.p_parts
    columns = element.swizzle_columns * (2 if v_share >= 128 and width % 128 == 0 else 1)
    return Ring(columns, width // columns, shape.p_parts, element.bytes * shape.tile_kv * max(columns, v_share))


def place_tmem(spec: Spec, shape: Shape) -> MemoryMap:
    """The first layout that fits. If none does, the refusal is that of the smallest."""
    *preferred, smallest = _tmem_layouts(spec, shape)
    for requests in preferred:
        try:
            return _allocate_tmem(requests, shape)
        except Refusal:
            continue
    return _allocate_tmem(smallest, shape)


def _tmem_layouts(spec: Spec, shape: Shape) -> Iterator[list[Request]]:
    """Two S stages come before one, and P apart, which frees S sooner, before P inside S."""
    given = spec.tmem.regions
    s, o = given.get("s", TmemRegion()), given.get("o", TmemRegion())
    where = f"with a Q tile of {shape.teams * ROWS} rows"
    either = [2] if shape.teams == 2 else [2, 1]
    o_stages = choose(("tmem", "o", "stages"), o.stages, [shape.teams], where)[0]
    p_options: list[TmemRegion | None] = [TmemRegion(), TmemRegion(reuses="s")]
    if shape.p_source == "smem" or "p" in given:
        p_options = [given.get("p")]

    stage_counts = choose(("tmem", "s", "stages"), s.stages, either, where)
    if (p := given.get("p")) and p.reuses == "s":
        stage_counts = choose(("tmem", "p", "stages"), p.stages, stage_counts, "to match the S that it reuses")
    for s_stages in stage_counts:
        for p in p_options:
            requests = {"s": _tmem_request("s", s, shape.tile_kv, s_stages)}
            if p:
                p_stages = choose(("tmem", "p", "stages"), p.stages, either[::-1], where)[0]
                p_columns = shape.tile_kv * shape.attention.element.bytes // _CELL_BYTES
                requests["p"] = _tmem_request("p", p, p_columns, p_stages)
            requests["o"] = _tmem_request("o", o, shape.o_columns, o_stages)
            yield [requests[name] for name in dict.fromkeys([*given, *requests])]


def _tmem_request(name: str, region: TmemRegion, columns: int, stages: int) -> Request:
    return Request(name, columns, ("tmem", name), stages, TMEM_ALIGN, region.at, region.reuses, _LIFETIMES[name])


def _allocate_tmem(requests: Sequence[Request], shape: Shape) -> MemoryMap:
    fixes = [
        Fix(("tmem", "p"), {"reuses": "s"}),
        Fix(("tmem", "s"), {"stages": 1}),
        Fix(("tmem", "p"), {"stages": 1}),
        *(Fix(request.key, {"at": None}) for request in requests if request.at is not None),
        Fix(("tiler",), {"q": ROWS}),
    ]
    if shape.o_columns > MMA_MAX_N:
        fixes.append(Fix(("tiler",), {"v": MMA_MAX_N}))
    return allocate(TMEM, requests, shape.attention.arch, fixes=fixes)


def place_smem(spec: Spec, shape: Shape, channels: Callable[[int], Sequence[Channel]]) -> tuple[MemoryMap, int]:
    """The map, and how many columns of O it can stage. O gets room only if the ring can still load ahead."""
    ring, asked = ring_of(shape), spec.smem.kv.stages
    fewest = _fewest_stages(asked, shape, ring)
    ahead = fewest + 1 + (shape.teams == 1 and ring.in_parts)

    def requests(stages: int, staging_columns: int) -> list[Request]:
        return _smem_requests(shape, ring, stages, staging_columns, channels(stages))

    for columns in [*_staging_widths(shape), 0]:
        for stages in [asked] if asked else range(max(_MOST_KV_STAGES, ahead), (ahead if columns else fewest) - 1, -1):
            if (layout := place(SMEM, requests(stages, columns))).fits:
                return layout, columns
    fixes = [
        *(Fix(("smem", "kv"), {"stages": stages}) for stages in range(min(asked or 0, 32) - 1, 0, -1)),
        Fix(("tiler",), {"q": ROWS}),
        Fix(("tiler",), {"kv": 64}),
        Fix(("operands",), {"p": "tmem"}),
    ]
    return allocate(SMEM, requests(asked or fewest, 0), shape.attention.arch, fixes=fixes), 0


def _fewest_stages(asked: int | None, shape: Shape, ring: Ring) -> int:
    fewest = ring.k_parts + ring.v_parts if shape.teams == 2 else 1
    if asked and asked < fewest:
        raise Refusal(
            ("smem", "kv", "stages"),
            f"two Q tiles take turns at one K and one V, which need {fewest} slots together",
            fixes=[Fix(("smem", "kv"), {"stages": fewest}), Fix(("tiler",), {"q": ROWS})],
        )
    return fewest


def _staging_widths(shape: Shape) -> list[int]:
    if not shape.attention.tiled_output:
        return []
    block = shape.attention.element.swizzle_columns
    return [columns for columns in (2 * block, block) if shape.o_columns % columns == 0]


def _smem_requests(
    shape: Shape, ring: Ring, stages: int, staging_columns: int, channels: Sequence[Channel]
) -> list[Request]:
    """The ring and its barriers come last of their kind, so that a change of its stages moves little else."""
    ring_key, width = ("smem", "kv"), shape.attention.element.bytes
    row_bytes = ROWS * width
    requests = [
        *[Request("factors", ROWS * _CELL_BYTES, ring_key, shape.teams, _CELL_BYTES)] * (not shape.attention.pointwise),
        *barrier_requests(sorted(channels, key=lambda channel: channel.name == "kv")),
        Request("tmem_address", _CELL_BYTES, ring_key, align=_CELL_BYTES),
        Request("q", row_bytes * shape.attention.padded_qk, ("tiler", "q"), shape.teams, SWIZZLE_ALIGN),
    ]
    if shape.p_source == "smem":
        requests.append(Request("p", row_bytes * shape.tile_kv, ("operands", "p"), shape.teams, SWIZZLE_ALIGN))
    if staging_columns:
        requests.append(Request("o", WARP * width * staging_columns, ring_key, WARPGROUP_WARPS, SWIZZLE_ALIGN))
    return [*requests, Request("kv", ring.slot_bytes, ring_key, stages, SWIZZLE_ALIGN)]
