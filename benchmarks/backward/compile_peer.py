"""Compile one peer's backward, with no GPU: `python -m benchmarks.backward.compile_peer PEER INDEX.json LABEL...`."""

import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.backward.peers import Choice, read_index
from benchmarks.compile_peer import PACKAGES, WatchedCache, ffpa_module, library_name, link
from benchmarks.grid import BACKWARD_ROWS, FA4, Row
from fmhagen.runtime.call.tensors import DTYPES


class FrontEnd(NamedTuple):
    call: Callable[[Row, list[Tensor]], tuple[int, int]]  # gives the rows and the keys of a tile
    caches: list[WatchedCache]  # in the order of the launches


def fa4() -> FrontEnd:
    module = importlib.import_module("flash_attn.cute.interface")
    steps = (module._bwd_preprocess, module._flash_attn_bwd, module._bwd_postprocess_convert)
    for step in steps:
        step.compile_cache = WatchedCache()
    # It describes the deterministic mode's counters through DLPack, which a fake tensor does not speak.
    module.utils.convert_from_dlpack_leading_static = lambda tensor, leading_dim, alignment, **_: module.to_cute_tensor(
        tensor, assumed_align=alignment, leading_dim=leading_dim
    )

    def call(row: Row, tensors: list[Tensor]) -> tuple[int, int]:
        module._flash_attn_bwd(*tensors, causal=row.causal, deterministic=row.deterministic)
        key = module._flash_attn_bwd.compile_cache.asked[-1]
        config = next(part for part in key if isinstance(part, module.BwdConfig))
        if config.pack_factor > 1 or config.head_loop or (row.deterministic and row.heads_q > row.heads_kv):
            raise NotImplementedError(f"at {row.label}, {FA4} groups its heads in a way that peers.py does not repeat")
        return config.tile_m, config.tile_n

    return FrontEnd(call, [step.compile_cache for step in steps])


def ffpa() -> FrontEnd:
    module = ffpa_module("_ffpa_bwd_sm90")
    backward, caches = module._ffpa_attn_backward_sm90, [WatchedCache() for _ in range(3)]
    module._bwd_preprocess.compile_cache, backward.compile_cache_dkdv, backward.compile_cache_dq = caches

    def call(row: Row, tensors: list[Tensor]) -> tuple[int, int]:
        backward(*tensors, causal=row.causal)
        return module.SM90_BWD_TILE_M, module.SM90_BWD_TILE_N

    return FrontEnd(call, caches)


def tensors_of(row: Row) -> list[Tensor]:
    """q, k, v, out, d_out and lse."""
    heads = (row.heads_q, row.heads_kv, row.heads_kv, row.heads_q, row.heads_q)
    lse = torch.empty((row.batch, row.heads_q, row.seq), device="cuda")
    return [*(lse.new_empty((row.batch, row.seq, n, row.head_dim), dtype=DTYPES[row.dtype]) for n in heads), lse]


def main(peer: str, index_path: Path, labels: list[str]) -> None:
    front_end = fa4() if peer == FA4 else ffpa()
    index = read_index(index_path)
    index.version = importlib.metadata.version(PACKAGES[peer])
    linked: dict[tuple[int, object], str] = {}
    for row in (row for row in BACKWARD_ROWS if row.label in labels):
        for cache in front_end.caches:
            cache.asked.clear()
        with FakeTensorMode():
            tile_q, tile_kv = front_end.call(row, tensors_of(row))
        launches = [(step, key) for step, cache in enumerate(front_end.caches) for key in cache.asked]
        for place, (step, key) in enumerate(launches):
            if (step, key) not in linked:
                linked[step, key] = library_name(peer, f"{row.label}, backward launch {place}")
                link(front_end.caches[step][key], index_path.with_name(linked[step, key]))
        index.rows[row.label] = Choice(tile_q=tile_q, tile_kv=tile_kv, libraries=[linked[each] for each in launches])
        index_path.write_text(index.model_dump_json(indent=2))
        print(f"{peer}: {row.label}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
