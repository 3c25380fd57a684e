"""What each process of the crew does, and the step that compiles our kernels for them.

`package` names the benchmark. Its module `bench` has a `Bench`, and `call_on_meta` to make our calls of a row.
"""

import contextlib
import importlib
import os
import shutil
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import torch

from benchmarks.backward import shelter
from benchmarks.masks.crew import Row
from benchmarks.masks.results import Measured, Results
from benchmarks.measure import GPU, own_versions
from fmhagen import KernelError, SpecError
from fmhagen.cli.compile import compile_all
from fmhagen.loading.sources import targets_of
from fmhagen.runtime.store.bundle import Bundle

ARCH = "sm_90a"


def prepare(package: str, rows: Sequence[Row], folder: Path) -> bool:
    """Returns whether every call has its kernels. One that has none does not stop the rest."""
    refused = record(package, rows, folder / "specs")
    for label, cause in refused.items():
        print(f"{label} is refused: {cause}", flush=True)
    targets = targets_of(map(str, sorted((folder / "specs").glob("*.yaml"))))
    compiled = compile_all(targets, Bundle(folder / "bundle"))
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{len(targets)} kernels; {folder} holds {size / 1e6:.1f} MB")
    return compiled and not refused


def record(package: str, rows: Sequence[Row], specs: Path) -> dict[str, str]:
    """Fill a folder afresh with the specs that `attention` derives. Returns why it refuses each row that it does."""
    shutil.rmtree(specs, ignore_errors=True)
    refused = {}
    with mock.patch.dict(os.environ, FMHAGEN_RECORD=str(specs), FMHAGEN_ARCH=ARCH), torch.enable_grad():
        for row in rows:
            try:
                importlib.import_module(f"{package}.bench").call_on_meta(row)
            except (KernelError, SpecError, ValueError) as error:
                refused[row.label] = shelter.described(error)
    return refused


def serve(package: str, folder: Path, with_peers: bool, pipe: Connection, rows: Sequence[Row], deadline: float) -> None:
    """See crew.Serve."""
    os.environ["FMHAGEN_BUNDLE"] = str(folder / "bundle")
    torch.set_num_threads(1)
    torch.cuda.set_stream(torch.cuda.Stream())
    bench = importlib.import_module(f"{package}.bench").Bench(GPU, with_peers)
    for row in rows:
        with contextlib.suppress(Exception):  # it comes again when the row is measured
            bench.warm(row, deadline)
        torch.cuda.empty_cache()
    torch.cuda.synchronize()
    pipe.send(Results(gpu=torch.cuda.get_device_name(), versions=own_versions(folder)))
    while row := pipe.recv():
        try:
            measured = bench.measure(row)
        except Exception as error:
            measured = Measured(failures={"all": shelter.described(error)})
        with contextlib.suppress(RuntimeError):  # after a fault, or a capture that failed
            torch.cuda.empty_cache()
        pipe.send((measured, bench.works()))
