"""What the registry knows of a family: kernels that share one barrier protocol, and so one set of templates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..model.arguments import Argument
from ..model.attention import Attention
from ..model.plan import Kernel, Plan
from ..spec.errors import Key
from ..spec.schema import Spec
from .pattern import listing_kernels, ranking_kernel

Knobs = Mapping[Key, tuple[object, ...]]

SPLIT_QUERIES = 8  # `num_splits` splits the sequences that have no more than these
_TABLE_WORDS = 7  # of a row of a plan's table, before the sequence's starts


@dataclass(frozen=True)
class Family:
    name: str  # of its folder
    serves: Callable[[Attention], bool]
    kernels: Callable[[Spec, Attention], tuple[Kernel, ...]]  # plans them, or raises a Refusal
    knobs: Knobs  # what `tune` tries: keys that change how a kernel works, and not what it is given or returns


def with_helpers(plan: Plan) -> tuple[Kernel, ...]:
    """A forward kernel, after those that append keys and order tiles, and before the one that merges its splits."""
    a = plan.attention
    listing = listing_kernels(plan, plan.cluster * plan.tile_q, plan.tile_kv, by_group=a.splits_keys)
    first = (*_appending(a), *listing)
    if a.planned:
        return *first, _planning(plan), plan, Kernel(name="merge")
    tickets = (Argument("tickets", "scratch", "int32", (4,), "whole"),) * (a.order == "dynamic")
    return (
        *first,
        *[Kernel(name="sort_sequences")] * a.varlen,
        *[ranking_kernel(tickets)] * a.ranks_tiles,
        *[Kernel(name="reset_tickets", scratch=tickets)] * (bool(tickets) and not a.ranks_tiles),
        plan,
        *[Kernel(name="combine")] * a.decode,
    )


def _appending(a: Attention) -> tuple[Kernel, ...]:
    if not a.append:
        return ()
    rotated = Argument("rotated_q", "scratch", a.dtype, ("batch", "seq_q", "heads_q", a.head_dim_qk), "tma")
    scratch = (Argument("lengths", "scratch", "int32", ("batch",), "rows"), *[rotated] * bool(a.append.rotary))
    return (Kernel(name="append_keys", scratch=scratch),)


def _planning(plan: Plan) -> Kernel:
    """The partial results have room for two tiles a CTA, or for all that `num_splits` can ask."""
    a = plan.attention
    tokens = "tokens_q" if a.varlen else "batch * seq_q"
    chosen = f"min({tokens} * heads_q, {2 * plan.tile_q}) * sm_count"
    asked = f"min({tokens}, {SPLIT_QUERIES} * batch) * heads_q * num_splits"
    table = ("batch + 1", _TABLE_WORDS + a.varlen + a.packed_keys + 2 * a.pooled)
    scratch = (
        Argument("table", "scratch", "int32", table, "whole", ("division", "work")),
        Argument("partials", "scratch", "fp32", ("partial_rows", a.head_dim_v + 8), "whole"),
    )
    return Kernel(name="plan_work", scratch=scratch, sizes=(("partial_rows", f"max({chosen}, {asked})"),))
