"""Compile one peer for some rows, with no GPU: `python -m benchmarks.compile_peer PEER INDEX.json LABEL...`."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.grid import FA4, FFPA, ROWS, Row
from benchmarks.peers import read_index
from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.store import trace
from fmhagen.runtime.store.compiler import c_compiler

PACKAGES = {FA4: "flash-attn-4", FFPA: "ffpa-attn"}


class WatchedCache(dict[object, Any]):
    """Takes the place of a peer's compile cache, to learn which kernels a call asked for."""

    def __init__(self) -> None:
        self.asked: list[object] = []

    def __contains__(self, key: object) -> bool:
        self.asked.append(key)
        return super().__contains__(key)

    def get(self, key: object, default: Any = None, /) -> Any:
        self.asked.append(key)
        return super().get(key, default)


def front_end(peer: str) -> Any:
    if peer == FA4:
        return importlib.import_module("flash_attn.cute.interface")._flash_attn_fwd
    return ffpa_module("_ffpa_fwd_sm90")._ffpa_attn_forward_sm90


def ffpa_module(name: str) -> Any:
    """FFPA's packages look for a GPU as they initialise, so they are registered without being run."""
    for package in ("ffpa_attn", "ffpa_attn.cute"):
        if not (spec := importlib.util.find_spec(package)):
            raise ModuleNotFoundError(package)
        sys.modules[package] = importlib.util.module_from_spec(spec)
    activation: Any = importlib.import_module("quack.activation")
    arch = importlib.import_module("cutlass.cute.arch")
    activation.sub_packed_f32x2 = arch.sub_packed_f32x2  # where FFPA's Blackwell kernels look for it
    return importlib.import_module(f"ffpa_attn.cute.{name}")


def call_with_fake_tensors(forward: Any, row: Row) -> None:
    with FakeTensorMode():
        shapes = [(row.batch, row.seq, heads, row.head_dim) for heads in (row.heads_q, row.heads_kv, row.heads_kv)]
        tensors = [torch.empty(shape, dtype=DTYPES[row.dtype], device="cuda") for shape in shapes]
        forward(*tensors, causal=row.causal, return_lse=True)


def library_name(peer: str, first_use: str) -> str:
    return f"{peer}-{hashlib.sha256(first_use.encode()).hexdigest()[:8]}.so"


def link(compiled: Any, library: Path) -> None:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        trace.write_object(compiled, file.name)
        subprocess.run(
            [*shlex.split(c_compiler()), "-shared", "-o", library, file.name, trace.runtime_archive()], check=True
        )


def compile_calls(peer: str, index_path: Path, calls: Mapping[str, Callable[[Any], None]]) -> None:
    """Each calls the front end that it is given, and the kernel that it asks for goes in the index under its label."""
    forward = front_end(peer)
    forward.compile_cache = cache = WatchedCache()
    index = read_index(index_path)
    index["versions"][peer] = importlib.metadata.version(PACKAGES[peer])
    linked: dict[object, str] = {}
    for label, call in calls.items():
        call(forward)
        if (key := cache.asked[-1]) not in linked:
            linked[key] = library_name(peer, label)
            link(cache[key], index_path.with_name(linked[key]))
        index["libraries"][label] = linked[key]
        index_path.write_text(json.dumps(index, indent=2))
        print(f"{peer}: {label}", flush=True)


def main(peer: str, index_path: Path, labels: list[str]) -> None:
    calls = {row.label: functools.partial(call_with_fake_tensors, row=row) for row in ROWS if row.label in labels}
    compile_calls(peer, index_path, calls)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
