"""How many parts a decode kernel cuts each sequence's keys into. The lengths are on the GPU, so shapes must decide."""

import functools

from fmhagen.runtime.arithmetic import ceil_div, formula
from fmhagen.runtime.interface import Interface, Sizes

# What a split costs beyond its keys, in KV tiles: filling the pipeline, and writing its result.
_SPLIT_COST = 2
_COMBINE_COST = 2  # likewise, of the second kernel, which one split does without
_HEAD_MULTIPLE = 8  # the rows that one query takes in a tile are its group of heads, rounded up to this
_MOST_WAVES = 3  # of tiles with chosen keys that are split. More are a prefill, whose splits would take much memory


def splits_for(interface: Interface, sizes: Sizes, sm_count: int) -> int:
    q_tiles, kv_tiles = (formula(text, frozenset(sizes))(sizes) for text in tile_counts(interface, sm_count))
    return quickest(q_tiles, kv_tiles, sm_count)


def tile_counts(interface: Interface, sm_count: int) -> tuple[str, str]:
    """Formulas for the Q tiles of a call, and for the KV tiles of each that may be shared out.

    Packed sequences are taken to be of their mean length, and caches to be full.
    """
    dims, tile_q, tile_kv = interface.dims, interface.tile_q, interface.tile_kv
    if "chosen" in dims:  # a tile is one token's heads
        tokens = "tokens_q" if interface.varlen else "batch * seq_q"
        q_tiles = f"{tokens} * heads_kv * ceil_div(heads_q // heads_kv, {tile_q})"
        return q_tiles, f"ceil_div(chosen, {tile_kv}) * min({_MOST_WAVES * sm_count} // ({q_tiles}), 1)"
    seq_q = "ceil_div(tokens_q, batch)" if interface.varlen else "seq_q"
    keys = "max_pages * page_size" if "pages" in dims else "seq_k" if "seq_k" in dims else "ceil_div(tokens_k, batch)"
    if (reach := interface.mask.open_side) is not None:
        keys = f"min({keys}, {seq_q} + {reach})"
    rows = f"{seq_q} * {_HEAD_MULTIPLE} * ceil_div(heads_q // heads_kv, {_HEAD_MULTIPLE})"
    return f"batch * heads_kv * ceil_div({rows}, {tile_q})", f"ceil_div({keys}, {tile_kv})"


@functools.lru_cache(maxsize=1024)
def quickest(q_tiles: int, kv_tiles: int, sm_count: int) -> int:
    def steps(splits: int) -> int:
        waves = ceil_div(q_tiles * splits, sm_count)
        return waves * (ceil_div(kv_tiles, splits) + _SPLIT_COST) + _COMBINE_COST * (splits > 1)

    return min(range(1, max(1, min(sm_count, kv_tiles // _SPLIT_COST)) + 1), key=steps)
