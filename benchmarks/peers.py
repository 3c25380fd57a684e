"""FlashAttention-4 and FFPA as libraries compiled ahead of time, which a GPU host calls with no DSL."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks.grid import FA4, FFPA, Row
from fmhagen.bench.workload import Attention
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.loader import open_library
from fmhagen.verify.inputs import Inputs

# What each peer's kernel takes after (q, k, v, out, lse, scale): features that are switched off here. These follow
# the versions in requirements.txt.
UNUSED_ARGUMENTS = {FA4: (*[None] * 9, (None, None), *[None] * 3), FFPA: (None,) * 5}


def prepare(rows: Sequence[Row], folder: Path) -> None:
    """Compile, for each row, the kernel that the peer's own front end picks for its shape."""
    for peer in UNUSED_ARGUMENTS:
        done = _index(folder, peer)["libraries"]
        compile_for("benchmarks.compile_peer", peer, index_path(folder, peer), [r for r in rows if r.label not in done])


def compile_for(script: str, peer: str, index: Path, rows: Sequence[Row]) -> None:
    """Run a script that compiles the peer for those of the rows in which it competes."""
    compile_labels(script, peer, index, [row.label for row in rows if peer in row.peers])


def compile_labels(script: str, peer: str, index: Path, labels: Sequence[str]) -> None:
    index.parent.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {
        "CUTE_DSL_ARCH": "sm_90a",
        "FLASH_ATTENTION_ARCH": "sm_90a",
        "FLASH_ATTENTION_NUM_SMS": "132",
    }
    if labels and subprocess.run([sys.executable, "-m", script, peer, index, *labels], env=environment).returncode:
        raise KernelError(f"{peer} did not compile: run `pip install --no-deps -r benchmarks/requirements.txt`")


def contender(folder: Path, peer: str, row: Row, inputs: Inputs) -> Attention:
    """Like our kernels, it allocates its results on each call and writes the LSE."""
    launch, unused = launcher(folder, peer, row.label), UNUSED_ARGUMENTS[peer]
    batch, seq, heads, dim = inputs.q.shape

    def call() -> torch.Tensor:
        out = torch.empty_like(inputs.q)
        lse = torch.empty((batch, heads, seq), dtype=torch.float32, device=out.device)
        launch(*inputs, out, lse, dim**-0.5, *unused)
        return out

    return call


def launcher(folder: Path, peer: str, label: str) -> Callable[..., None]:
    libraries = _index(folder, peer)["libraries"]
    if label not in libraries:
        raise KernelError(f"{folder} has no {peer} for {label}: run the prepare step")
    return open_library(folder / libraries[label])


def versions(folder: Path) -> dict[str, str]:
    return {name: version for peer in UNUSED_ARGUMENTS for name, version in _index(folder, peer)["versions"].items()}


def index_path(folder: Path, peer: str) -> Path:
    return folder / f"{peer}.json"


def _index(folder: Path, peer: str) -> dict[str, dict[str, str]]:
    return read_index(index_path(folder, peer))


def read_index(path: Path) -> dict[str, dict[str, str]]:
    """The peer's version, and its library for each row's label."""
    return json.loads(path.read_text()) if path.exists() else {"versions": {}, "libraries": {}}
