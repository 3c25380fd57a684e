"""Where a Blackwell kernel keeps things: S, P and O in TMEM, and its operands in SMEM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...model.allocator import ALWAYS, Lifetime, MemoryMap, Request, allocate, place, round_up
from ...model.hardware import MMA_MAX_N, SMEM, SWIZZLE_ALIGN, TMEM, TMEM_ALIGN, TMEM_LANES, WARP, WARPGROUP_WARPS
from ...model.rules import choose, first_accepted, refuse_if_set
from ...model.warps import Channel, barrier_requests
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec, TmemRegion
from ..dealing import board_request
from .shapes import HALF_ROWS, SLOT_ELEMENTS, Shape

_CELL_BYTES = 4
_MOST_KV_STAGES = 8  # by default
_MOST_S_STAGES = 8

# A step's phases. The softmax has all of S in registers before it writes any P, and O lasts from step to step.
_QK, _READ_S, _WRITE_P, _PV = range(4)
_LIFETIMES = {"s": Lifetime(_QK, _READ_S), "p": Lifetime(_WRITE_P, _PV), "o": ALWAYS, "q": ALWAYS}


@dataclass(frozen=True)
class Ring:
    """How a CTA's shares of K and V are cut to pass through the ring: K by columns, and V as P or as O is."""

    k_keys: int
    k_columns: int
    k_parts: int
    v_keys: int
    v_columns: int
    v_parts: int  # none, where the slot of K serves as V
    slot_bytes: int

    def depth(self, shape: Shape) -> int:
        """The 16-bit columns that Q K' covers."""
        return shape.attention.padded_q if self.k_parts > 1 else shape.attention.depth_q


def ring_of(shape: Shape) -> Ring:
    """Whole tiles, unless K is so much wider than V that slots of its size would be few and half empty."""
    width, element = shape.attention.padded_q, shape.attention.element
    block, k_keys = element.swizzle_columns, shape.tile_kv // shape.ctas
    v_keys, v_columns = shape.tile_kv, round_up(shape.pv_mma_columns // shape.ctas, block)
    if shape.shared_slots:
        return Ring(k_keys, width, 1, v_keys, width, 0, element.bytes * k_keys * width)
    if shape.row_threads == 2:
        room = max(v_keys * v_columns, SLOT_ELEMENTS // 2, k_keys * block)
        k_columns = max(n for n in range(block, width + 1, block) if width % n == 0 and k_keys * n <= room)
    elif width <= max(128, shape.o_columns) or k_keys * width <= v_keys * v_columns * 3 // 2 * (shape.ctas - 1):
        k_columns = width
    else:
        v_keys //= shape.p_parts
        k_columns = block * (2 if v_keys * v_columns >= k_keys * 128 and width % 128 == 0 else 1)
    slot_bytes = element.bytes * max(k_keys * k_columns, v_keys * v_columns)
    v_parts = shape.pv_mmas * shape.tile_kv // v_keys
    return Ring(k_keys, k_columns, width // k_columns, v_keys, v_columns, v_parts, slot_bytes)


def place_tmem(spec: Spec, shape: Shape) -> MemoryMap:
    """The first layout that fits. If none does, the refusal is that of the smallest."""
    return first_accepted(_tmem_layouts(spec, shape), lambda requests: _allocate_tmem(requests, shape))


def _tmem_layouts(spec: Spec, shape: Shape) -> Iterator[list[Request]]:
    """Two S stages come before one, and P apart, which frees S sooner, before P inside S."""
    given = spec.tmem.regions
    s, o, q = (given.get(name, TmemRegion()) for name in "soq")
    where = f"with a Q tile of {shape.tile_q} rows"
    either = [2] if shape.teams == 2 else [2, 1]
    for name, region in (("o", o), ("q", q)):
        choose(("tmem", name, "stages"), region.stages, [shape.teams], where)
    if shape.q_source == "smem":
        refuse_if_set(("tmem", "q"), given.get("q"), "Q is in SMEM")
    p_options: list[TmemRegion | None] = [TmemRegion(), TmemRegion(reuses="s")]
    if shape.p_source == "smem" or "p" in given:
        p_options = [given.get("p")]

    possible = range(shape.teams, _MOST_S_STAGES + 1)
    stage_counts = either if s.stages is None else choose(("tmem", "s", "stages"), s.stages, possible, where)
    if (p := given.get("p")) and p.reuses == "s" and p.stages:
        matching = stage_counts if s.stages else possible
        stage_counts = choose(("tmem", "p", "stages"), p.stages, matching, "to match the S that it reuses")
    for s_stages in stage_counts:
        for p in p_options:
            requests = {"s": _tmem_request("s", s, shape.tile_kv // shape.row_threads, s_stages)}
            if p:
                own = [s_stages] if p.reuses == "s" else either[::-1]
                p_stages = choose(("tmem", "p", "stages"), p.stages, own, where)[0]
                requests["p"] = _tmem_request("p", p, _packed(shape, shape.tile_kv), p_stages)
            requests["o"] = _tmem_request("o", o, shape.o_columns, shape.teams)
            if spec.tiler.v and not given:  # a refusal then points at the key that made O so wide
                requests["o"] = replace(requests["o"], key=("tiler", "v"))
            if shape.q_source == "tmem":
                requests["q"] = _tmem_request("q", q, _packed(shape, ring_of(shape).depth(shape)), shape.teams)
            yield [requests[name] for name in dict.fromkeys([*given, *requests])]


def _packed(shape: Shape, values: int) -> int:
    return values * shape.attention.element.bytes // _CELL_BYTES


def _tmem_request(name: str, region: TmemRegion, columns: int, stages: int) -> Request:
    return Request(name, columns, ("tmem", name), stages, TMEM_ALIGN, region.at, region.reuses, _LIFETIMES[name])


def _allocate_tmem(requests: Sequence[Request], shape: Shape) -> MemoryMap:
    fixes = [
        Fix(("tmem", "p"), {"reuses": "s"}),
        *(Fix(("tmem", "s"), {"stages": stages}) for stages in _fewer_stages(requests)),
        Fix(("tmem", "p"), {"stages": 1}),
        *(Fix(request.key, {"at": None}) for request in requests if request.at is not None),
        Fix(("tiler",), {"q": TMEM_LANES}),
        *[Fix(("operands",), {"q": None})] * (shape.q_source == "tmem"),
        *[Fix(("tiler",), {"kv": 128})] * (shape.tile_kv > 128),
    ]
    if shape.o_columns > MMA_MAX_N:
        fixes += [Fix(("tiler",), {"q": HALF_ROWS}), Fix(("tiler",), {"v": MMA_MAX_N})]
    return allocate(TMEM, requests, shape.attention.arch, fixes=fixes)


def _fewer_stages(requests: Sequence[Request]) -> range:
    return range(next(request.stages for request in requests if request.name == "s") - 1 or 1, 0, -1)


def place_smem(spec: Spec, shape: Shape, channels: Callable[[int], Sequence[Channel]]) -> tuple[MemoryMap, int]:
    """The map, and how many columns of O it can stage. O gets room only if the ring can still load ahead."""
    ring, asked = ring_of(shape), spec.smem.kv.stages
    fewest = _fewest_stages(asked, shape, ring)
    ahead = fewest + 1 + (shape.teams == 1 and ring.k_parts > 1) if ring.v_parts else max(fewest, 3)

    def requests(stages: int, staging_columns: int) -> list[Request]:
        return _smem_requests(shape, ring, stages, staging_columns, channels(stages))

    for columns in [*_staging_widths(shape), 0]:
        for stages in [asked] if asked else range(max(_MOST_KV_STAGES, ahead), (ahead if columns else fewest) - 1, -1):
            if (layout := place(SMEM, requests(stages, columns))).fits:
                return layout, columns
    fixes = [
        *(Fix(("smem", "kv"), {"stages": stages}) for stages in range(min(asked or 0, 32) - 1, 0, -1)),
        Fix(("tiler",), {"q": TMEM_LANES}),
        Fix(("tiler",), {"kv": 64}),
        Fix(("operands",), {"p": "tmem"}),
    ]
    return allocate(SMEM, requests(asked or fewest, 0), shape.attention.arch, fixes=fixes), 0


def _fewest_stages(asked: int | None, shape: Shape, ring: Ring) -> int:
    fewest = shape.shared_slots or (ring.k_parts + ring.v_parts if shape.teams == 2 else 1)
    if asked and asked < fewest:
        cause = (
            "a K that stays as V, and the next" if shape.shared_slots else "two Q tiles take turns at one K and one V"
        )
        raise Refusal(
            ("smem", "kv", "stages"),
            f"{cause}, which need {fewest} slots together",
            fixes=[Fix(("smem", "kv"), {"stages": fewest}), Fix(("tiler",), {"q": TMEM_LANES})],
        )
    return fewest


def _staging_widths(shape: Shape) -> list[int]:
    if not shape.attention.tiled_output:
        return []
    block = shape.attention.element.swizzle_columns
    if shape.row_threads == 2:  # a thread has runs of half an MMA's columns, and the ring needs the room
        return [block] * (shape.pv_mma_columns // 2 % block == 0)
    return [columns for columns in (2 * block, block) if shape.o_columns % columns == 0]


def _smem_requests(
    shape: Shape, ring: Ring, stages: int, staging_columns: int, channels: Sequence[Channel]
) -> list[Request]:
    """The ring and its barriers come last of their kind, so that a change of its stages moves little else."""
    a, ring_key = shape.attention, ("smem", "kv")
    width, lanes = a.element.bytes, TMEM_LANES * _CELL_BYTES
    requests = [
        *[Request("factors", lanes, ring_key, shape.teams, _CELL_BYTES)] * (not a.pointwise),
        *[Request("mailbox", lanes, ring_key, align=_CELL_BYTES)] * (shape.row_threads == 2 and not a.pointwise),
        *[board_request(a)] * (a.order != "static"),
        *barrier_requests(sorted(channels, key=lambda channel: channel.name.startswith("kv"))),
        Request("tmem_address", _CELL_BYTES, ring_key, align=_CELL_BYTES),
        Request("q", shape.rows * width * shape.attention.padded_q, ("tiler", "q"), shape.teams, SWIZZLE_ALIGN),
    ]
    if shape.p_source == "smem":
        p_bytes = shape.rows * width * round_up(shape.tile_kv, a.element.swizzle_columns)
        requests.append(Request("p", p_bytes, ("operands", "p"), shape.teams, SWIZZLE_ALIGN))
    if staging_columns:
        requests.append(Request("o", WARP * width * staging_columns, ring_key, WARPGROUP_WARPS, SWIZZLE_ALIGN))
    return [*requests, Request("kv", ring.slot_bytes, ring_key, stages, SWIZZLE_ALIGN)]
