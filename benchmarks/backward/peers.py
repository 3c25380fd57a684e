"""The backward passes of FlashAttention-4 and FFPA, as libraries compiled ahead of time.

A call does on the GPU all that the peer's front end does: it allocates, clears, preprocesses, runs and converts.
The kernels' positional arguments follow the versions in requirements.txt, and each None is a feature switched off.
"""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import pydantic
import torch
from torch import Tensor

from benchmarks.grid import FA4, FFPA, Row
from benchmarks.peers import compile_for
from fmhagen.bench.workload import Backward
from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.loader import open_library

Launch = Callable[..., None]
_GIVEN = ("q", "k", "v", "out", "lse", "d_out")


class Choice(pydantic.BaseModel):
    """What a peer's front end picks for one row."""

    tile_q: int
    tile_kv: int
    libraries: list[str]  # in the order of their launches


class Index(pydantic.BaseModel):
    version: str = ""
    rows: dict[str, Choice] = {}  # by label


def prepare(rows: Sequence[Row], folder: Path) -> None:
    for peer in _CALLS:
        path = _index_path(folder, peer)
        done = read_index(path).rows
        compile_for("benchmarks.backward.compile_peer", peer, path, [row for row in rows if row.label not in done])


def contender(folder: Path, peer: str, row: Row, given: Tensors) -> Backward:
    if not (choice := read_index(_index_path(folder, peer)).rows.get(row.label)):
        raise KernelError(f"{folder} has no {peer} for {row.label}: run the prepare step")
    launches = [open_library(folder / name) for name in choice.libraries]
    return functools.partial(_CALLS[peer], row, choice, launches, *(given[key] for key in _GIVEN))


def versions(folder: Path) -> dict[str, str]:
    return {peer: version for peer in _CALLS if (version := read_index(_index_path(folder, peer)).version)}


def read_index(path: Path) -> Index:
    return Index.model_validate_json(path.read_bytes()) if path.exists() else Index()


def _index_path(folder: Path, peer: str) -> Path:
    return folder / f"{peer}-backward.json"


def _fa4(row: Row, choice: Choice, launches: Sequence[Launch], *tensors: Tensor) -> Tensors:
    """It sums dQ in fp32 and then converts it, and where heads share their keys dK and dV too."""
    q, k, v, out, lse, d_out = tensors
    preprocess, main, *conversions = launches
    scale, q_tiles, kv_tiles = row.head_dim**-0.5, *(math.ceil(row.seq / n) for n in (choice.tile_q, choice.tile_kv))
    results = [torch.empty_like(tensor) for tensor in (q, k, v)]
    delta, lse_log2 = _statistics(lse, choice)
    sums = [lse.new_empty((row.batch, row.heads_q, q_tiles * choice.tile_q * row.head_dim)), *results[1:]]
    if row.heads_q > row.heads_kv:
        sums[1:] = (lse.new_zeros((row.batch, row.heads_kv, kv_tiles * choice.tile_kv * row.head_dim)) for _ in "kv")
    turns = q.new_zeros((row.batch, row.heads_q, q_tiles, 1), dtype=torch.int32) if row.deterministic else None

    preprocess(out, d_out, delta, lse, lse_log2, sums[0], *[None] * 5, 1.0, None, None)
    main(q, k, v, d_out, lse_log2, delta, *sums, scale, *[None] * 6, turns, None, None, (None, None), *[None] * 3)
    for convert, total, result, factor in zip(conversions, sums, results, (scale, scale, 1.0), strict=False):
        convert(total, result, factor, *[None] * 4)
    return dict(zip("qkv", results, strict=True))


def _ffpa(row: Row, choice: Choice, launches: Sequence[Launch], *tensors: Tensor) -> Tensors:
    q, k, v, out, lse, d_out = tensors
    preprocess, by_keys, by_queries = launches
    d_q, d_k, d_v = (torch.zeros_like(tensor) for tensor in (q, k, v))
    delta, lse_log2 = _statistics(lse, choice)
    preprocess(out, d_out, delta, lse, lse_log2, *[None] * 4)
    for launch, results in ((by_keys, (d_k, d_v)), (by_queries, (d_q,))):
        launch(q, k, v, d_out, lse_log2, delta, *results, row.head_dim**-0.5, None, None)
    return {"q": d_q, "k": d_k, "v": d_v}


def _statistics(lse: Tensor, choice: Choice) -> list[Tensor]:
    """Room for the row sums of out * d_out, and for the LSE in base 2, in whole tiles."""
    batch, heads, seq = lse.shape
    return [lse.new_empty((batch, heads, math.ceil(seq / choice.tile_q) * choice.tile_q)) for _ in range(2)]


_CALLS: dict[str, Callable[..., Tensors]] = {FA4: _fa4, FFPA: _ffpa}
