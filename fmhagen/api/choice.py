"""Which schedule suits a call. All choice by extents is made here, anew for each shape."""

import functools
from typing import NamedTuple

from fmhagen.runtime.call.tensors import Tensors

DECODE_TOKENS = 4  # up to this many queries a sequence, the keys are what there is to share out among the SMs
SHORT_KEYS = 512  # up to this many, four teams are faster than three, where their registers hold the head
SHORT_HEAD_DIM = 80
THIN_GROUP = 32  # up to this many rows for each KV head, tiles of 16 read an FP8 cache faster than one of 64
THIN_SPARE_ROWS = 4  # that a ragged batch's longer sequences may add for each sequence, as tiles of 16 are slow there

# A rough model of a dense call's time, counted in the keys that one tile goes through.
_WORKERS = 132
_TILE_ROWS = 128
_PLANNED_RATE = 0.9
_PLANNING_KEYS = 768


class Schedule(NamedTuple):
    decode: bool
    order: str
    rows: int | None = None  # of a tile
    is_low: bool = False  # whether most tiles have few rows, for which Blackwell has a tile of 64
    is_thin: bool = False  # whether nearly all have very few, for which Hopper has one of 16 over an FP8 cache


Schedules = tuple[Schedule, ...]
Band = tuple[int | None, int | None]


class Choice(NamedTuple):
    """What a call's options say about its schedule."""

    band: Band
    decode: bool | None
    split: bool  # whether it gives num_splits
    adjusts_scores: bool  # by a softcap, a score, a condition, an attn_mask or dropout


PLANNED = (Schedule(False, "planned"),)
STATIC = {decode: (Schedule(decode, "static"),) for decode in (False, True)}
DYNAMIC = {decode: (Schedule(decode, "dynamic"), *STATIC[decode]) for decode in (False, True)}
LOW = {few: (Schedule(False, "planned", is_low=few),) for few in (False, True)}
BY_LENGTHS = {few: LOW[few] + LOW[not few] + STATIC[few] + STATIC[not few] for few in (False, True)}
FOUR_TEAMS = (Schedule(False, "dynamic", 256),)


def schedules_for(given: Tensors, q: tuple[int, ...], k: tuple[int, ...], choice: Choice) -> Schedules:
    """Those that serve a call, the best first. The rest are for bundles that lack it."""
    schedules = _by_extents(given, q, k, choice)
    if given["k"].itemsize > 1 or choice.split:  # with num_splits, a sequence's tiles must not depend on its batch
        return schedules
    return _with_thin(schedules, _has_thin_tiles(given, q, k))


def _has_thin_tiles(given: Tensors, q: tuple[int, ...], k: tuple[int, ...]) -> bool:
    tokens, group = q[-3], q[-2] // max(k[-2], 1)
    if "cu_seqlens_q" not in given:
        return tokens * group <= THIN_GROUP
    batch = given["cu_seqlens_q"].numel() - 1
    return group <= THIN_GROUP and (tokens - batch) * group <= THIN_SPARE_ROWS * batch


@functools.cache
def _with_thin(schedules: Schedules, suits: bool) -> Schedules:
    thin = tuple(each._replace(is_thin=True) for each in schedules if each.decode or each.order == "planned")
    best = schedules[0]._replace(is_thin=True)
    return (best, *schedules, *thin[1:]) if suits and best in thin else schedules + thin


def _by_extents(given: Tensors, q: tuple[int, ...], k: tuple[int, ...], choice: Choice) -> Schedules:
    (band, decode, split, adjusts_scores), varlen = choice, "cu_seqlens_q" in given
    if "indices" in given:  # such a kernel splits keys by itself
        return (STATIC if varlen else DYNAMIC)[False]
    if decode is not None:
        return (STATIC if varlen else DYNAMIC)[bool(decode)]
    few = q[-3] <= DECODE_TOKENS * (given["cu_seqlens_q"].numel() - 1 if varlen else 1)
    if varlen or "seqlens_k" in given:  # only the GPU knows the lengths
        return PLANNED + STATIC[True] if split else BY_LENGTHS[few]
    if few:
        return DYNAMIC[True]
    if split:
        return PLANNED + STATIC[True]
    usual = PLANNED + DYNAMIC[False] if _plan_pays(q, k, band) else DYNAMIC[False] + PLANNED
    if adjusts_scores or band[0] is not None or max(q[-1], given["v"].shape[-1]) > SHORT_HEAD_DIM:
        return usual
    if given["k"].itemsize == 1:  # FP8 leaves no room for a fourth team
        return usual
    return FOUR_TEAMS + usual if k[-3] <= SHORT_KEYS else usual + FOUR_TEAMS


def _plan_pays(q: tuple[int, ...], k: tuple[int, ...], band: Band) -> bool:
    """It does where plain tiles would be mostly empty, or too few to fill the GPU."""
    queries, heads, keys, kv_heads, (left, right) = q[-3], q[-2], k[-3], k[-2], band
    if keys <= _PLANNING_KEYS or not kv_heads:
        return False
    longest = keys if left is None or right is None else min(keys, left + right + _TILE_ROWS)
    mean = longest if (left is None) == (right is None) else keys - min(queries, keys) / 2
    per_tile = q[0] * mean / _WORKERS
    plain = per_tile * heads * -(-queries // _TILE_ROWS)
    packed = per_tile * kv_heads * -(-queries * heads // (kv_heads * _TILE_ROWS))
    return packed / _PLANNED_RATE + _PLANNING_KEYS < max(plain, longest)
