"""How many parts a decode kernel cuts each sequence's keys into. The lengths are on the GPU, so shapes must decide."""

import functools

from fmhagen.runtime.arithmetic import ceil_div
from fmhagen.runtime.interface import Interface, Sizes

# What a split costs beyond its keys, in KV tiles: filling the pipeline, and writing its result.
_SPLIT_COST = 2
_COMBINE_COST = 2  # likewise, of the second kernel, which one split does without
_MOST_SPLIT_WAVES = 3  # of tiles with chosen keys
_HEAD_MULTIPLE = 8  # the rows that one query takes in a tile are its group of heads, rounded up to this


def splits_for(interface: Interface, sizes: Sizes, sm_count: int) -> int:
    if "chosen" in sizes:
        return _splits_of_chosen(interface, sizes, sm_count)
    batch, heads_kv = sizes["batch"], sizes["heads_kv"]
    seq_q, seq_k = sizes.get("seq_q") or ceil_div(sizes["tokens_q"], batch), keys_a_sequence(sizes)
    rows = seq_q * _HEAD_MULTIPLE * ceil_div(sizes["heads_q"] // heads_kv, _HEAD_MULTIPLE)
    q_tiles = batch * heads_kv * ceil_div(rows, interface.tile_q)
    return _quickest(q_tiles, ceil_div(_keys_in_reach(interface, seq_q, seq_k), interface.tile_kv), sm_count)


def _splits_of_chosen(interface: Interface, sizes: Sizes, sm_count: int) -> int:
    """A tile is one token's heads. A prefill is left whole, as its splits would take fp32 memory for every row."""
    tokens, heads_kv = sizes.get("tokens_q") or sizes["batch"] * sizes["seq_q"], sizes["heads_kv"]
    q_tiles = tokens * heads_kv * ceil_div(sizes["heads_q"] // heads_kv, interface.tile_q)
    if q_tiles > _MOST_SPLIT_WAVES * sm_count:
        return 1
    return _quickest(q_tiles, ceil_div(sizes["chosen"], interface.tile_kv), sm_count)


def keys_a_sequence(sizes: Sizes) -> int:
    """Packed sequences are taken to be of their mean length, and caches to be full."""
    if "pages" in sizes:
        return sizes["max_pages"] * sizes["page_size"]
    return sizes["seq_k"] if "seq_k" in sizes else ceil_div(sizes["tokens_k"], sizes["batch"] or 1)


def _keys_in_reach(interface: Interface, seq_q: int, seq_k: int) -> int:
    reach = interface.mask.open_side
    return seq_k if reach is None else min(seq_k, seq_q + reach)


@functools.lru_cache(maxsize=1024)
def _quickest(q_tiles: int, kv_tiles: int, sm_count: int) -> int:
    def steps(splits: int) -> int:
        waves = ceil_div(q_tiles * splits, sm_count)
        return waves * (ceil_div(kv_tiles, splits) + _SPLIT_COST) + _COMBINE_COST * (splits > 1)

    return min(range(1, max(1, min(sm_count, kv_tiles // _SPLIT_COST)) + 1), key=steps)
