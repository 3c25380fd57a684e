"""The small kernels that find the tiles of a pattern, and their scratch, for every family and both directions."""

from ..model.arguments import Argument, Dims
from ..model.attention import Attention
from ..model.plan import Kernel, Plan

MASK_KEYS = 32  # a pattern or a list of indices is read in runs of so many, a key for each lane


def listing_kernels(plan: Plan, rows: int, keys: int, by_group: bool) -> list[Kernel]:
    """A list is for a tile of `rows` and names tiles of `keys`. If `by_group`, it serves all heads of a KV head."""
    a = plan.attention
    if not a.listed:
        return []
    positions = _positions(a)
    blocks = ("key_words", f"ceil_div({positions}, {MASK_KEYS})")
    bounds = _scratch("bounds", len(a.mask.labels), "label_rows", "key_words", 2)
    label_rows = ("label_rows", "1" if a.packed_keys else "batch")
    summary = _scratch("summary", "mask_batch", "mask_heads", "row_blocks", "key_words")
    bits = _scratch("bits", "mask_batch", "mask_heads", "key_words", "mask_rows")
    row_blocks = ("row_blocks", "ceil_div(mask_rows, 64)")
    sizes = (
        ("list_heads", _heads(a, by_group)),
        ("lists", _tiles(a, rows, "tokens_q" if a.varlen else "seq_q", _rows_per_token(a))),
        ("list_words", f"ceil_div({positions}, {keys}) + 1"),
    )
    return [
        *[Kernel(name="bound_labels", scratch=(bounds,), sizes=(blocks, label_rows))] * bool(a.mask.labels),
        *[Kernel(name="summarize_mask", scratch=(summary, *[bits] * (not a.biased)), sizes=(blocks, row_blocks))]
        * bool(a.mask.tensor),
        Kernel(name="list_tiles", scratch=(_scratch("lists", "list_heads", "lists", "list_words"),), sizes=sizes),
    ]


def ranking_kernel(tickets: tuple[Argument, ...]) -> Kernel:
    """It also resets any tickets, which saves a launch."""
    return Kernel(name="rank_tiles", scratch=(_scratch("ranks", "list_heads", "lists"), *tickets))


def visitors_kernel(plan: Plan, keys: int, notes_longest: bool) -> Kernel:
    a = plan.attention
    sizes = (
        ("key_lists", _tiles(a, keys, _positions(a))),
        ("key_list_words", f"ceil_div({'tokens_q' if a.varlen else 'seq_q'}, {plan.tile_q}) + 1"),
    )
    visitors = _scratch("visitors", "list_heads", "key_lists", "key_list_words")
    return Kernel(name="list_visitors", scratch=(visitors, *[_scratch("longest", 4)] * notes_longest), sizes=sizes)


def _scratch(name: str, *dims: str | int) -> Argument:
    return Argument(name, "scratch", "int32", Dims(dims), "whole", ("pattern",))


def _positions(a: Attention) -> str:
    return "tokens_k" if a.packed_keys else "max_pages * page_size" if a.page else "seq_k"


def _heads(a: Attention, by_group: bool) -> str:
    heads = "heads_kv" if by_group else "heads_q"
    return heads if "head" in a.where_leaves else f"min(mask_heads, {heads})" if a.mask.tensor else "1"


def _rows_per_token(a: Attention) -> str:
    return " * (heads_q // heads_kv)" if a.planned else " * 8 * ceil_div(heads_q // heads_kv, 8)" if a.decode else ""


def _tiles(a: Attention, size: int, length: str, factor: str = "") -> str:
    """Those of the whole batch, or of one sequence where all have the same pattern."""
    if length.startswith("tokens"):
        return f"{length}{factor} // {size} + batch"
    batch = "batch * " if a.mask.labels or a.ragged_keys else "mask_batch * " if a.mask.tensor else ""
    return f"{batch}ceil_div({length}{factor}, {size})"
