"""The steps that compile and time. `prepare` needs no GPU, and `run` needs no DSL."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from benchmarks import measure, peers
from benchmarks.backward import shelter
from benchmarks.grid import CUDNN, FA4
from benchmarks.results import Results, Timing
from benchmarks.workloads import backends, flash4, graphs
from benchmarks.workloads.case import HELD, TORCH, Case, Row
from benchmarks.workloads.check import Checker
from benchmarks.workloads.problem import Problem
from benchmarks.workloads.sections import SECTIONS
from fmhagen import KernelError, SpecError
from fmhagen.bench import timing
from fmhagen.cli.compile import compile_all
from fmhagen.loading.sources import targets_of
from fmhagen.runtime.store.bundle import Bundle

ARCH = "sm_90a"
MOST_PROCESSES = 8
# The same share of rest as the dense benchmark has, in shorter turns.
METHOD = timing.Method(burst_seconds=0.009, rest_seconds=0.021, graph_calls=8)
SWEEP_METHOD = timing.Method(rounds=3, burst_seconds=0.004, rest_seconds=0.01, graph_calls=8)
HELD_METHOD = timing.Method(rounds=3, rest_seconds=0.03, graph_calls=4)


def prepare(rows: Sequence[Row], folder: Path, with_peers: bool = True) -> bool:
    """Returns whether every call has its kernel. One that has none does not stop the rest."""
    refused = record(rows, folder / "specs")
    for label, cause in refused.items():
        print(f"{label} is refused: {cause}", flush=True)
    specs = sorted((folder / "specs").glob("*.yaml"))
    compiled = compile_all(targets_of(map(str, specs)), Bundle(folder / "bundle"))
    if with_peers:
        flash4.prepare(rows, folder / "peers")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{len(specs)} kernels of ours; {folder} holds {size / 1e6:.1f} MB")
    return compiled and not refused


def record(rows: Sequence[Row], specs: Path) -> dict[str, str]:
    """Fill a folder afresh with the specs that `attention` derives. Returns why it refuses each row that it does."""
    shutil.rmtree(specs, ignore_errors=True)
    refused = {}
    with mock.patch.dict(os.environ, FMHAGEN_RECORD=str(specs), FMHAGEN_ARCH=ARCH):
        for row in rows:
            for case in row.cases.values():
                try:
                    Problem.of(case, torch.device("meta")).ours()
                except (KernelError, SpecError, ValueError) as error:
                    refused[row.label] = shelter.described(error)
    return refused


def run(rows: Sequence[Row], folder: Path, results_path: Path, with_peers: bool = True) -> bool:
    """Time everything, saving the results after each row. Returns whether every contender ran and was right."""
    measure.check_prepared({"bundle": Bundle(folder / "bundle").manifest})
    results_path.parent.mkdir(parents=True, exist_ok=True)
    bench = _Bench(folder, with_peers)
    steps = {row.label: functools.partial(bench.row, row) for row in rows}
    # With fewer hardware queues, a stream may share one with a stream that sleeps.
    with mock.patch.dict(os.environ, FMHAGEN_BUNDLE=str(folder / "bundle"), CUDA_DEVICE_MAX_CONNECTIONS="32"):
        results = shelter.run(steps, bench.start, results_path, MOST_PROCESSES)
    return not (results.failures or any(each.misses for row in results.studies.values() for each in row.values()))


@dataclass(frozen=True)
class _Entry:
    """A contender that has been checked and captured."""

    case: Case
    call: backends.Contender
    checker: Checker
    misses: list[str]
    replay: timing.Contender


@dataclass(frozen=True)
class _Bench:
    folder: Path
    with_peers: bool

    def start(self) -> Results:
        versions = peers.versions(self.folder / "peers") | measure.own_versions(self.folder)
        return Results(gpu=torch.cuda.get_device_name(), versions=versions, gemm_tflops=[], rows={})

    def row(self, row: Row, results: Results) -> str:
        torch.cuda.empty_cache()  # earlier rows' graphs each had a pool, which nothing else can use
        method = HELD_METHOD if row.held else SWEEP_METHOD if row in SECTIONS["sweeps"] else METHOD
        entries = self._enter(row, method, results.failures)
        replays = {name: entry.replay for name, entry in entries.items()}
        seconds = (graphs.compare_held if row.held else graphs.compare)(replays, method)
        timings = {}
        for name, entry in entries.items():
            timings[name] = Timing(seconds=seconds[name], work=entry.case.flops, misses=entry.misses)
            if row.held:
                misses = entry.checker.misses(
                    graphs.while_held(functools.partial(_finished, entry.call), seconds[name])
                )
                timings[name + HELD] = Timing(seconds=seconds[name + HELD], work=entry.case.flops, misses=misses)
        results.studies[row.label] = timings
        figures = ", ".join(f"{name} {each.seconds * 1e6:.1f} us" for name, each in timings.items())
        wrong = "".join(f"\n  {name} is wrong: {each.misses[0]}" for name, each in timings.items() if each.misses)
        return f"{row.label}: {figures or 'no figures'}{wrong}"

    def _enter(self, row: Row, method: timing.Method, failures: dict[str, str]) -> dict[str, _Entry]:
        entries: dict[str, _Entry] = {}

        def enter(name: str, call: backends.Contender, checker: Checker) -> None:
            misses = checker.misses(call())
            entries[name] = _Entry(checker.problem.case, call, checker, misses, graphs.replay_of(call, method))

        checkers = {name: Checker(Problem.of(case, measure.GPU)) for name, case in row.cases.items()}
        for name, checker in checkers.items():
            with _recorded(row, name, failures):
                enter(name, checker.problem.ours, checker)
        first = next(iter(checkers.values()))
        for peer in row.peers if self.with_peers else ():
            if peer not in failures:
                with _recorded(row, peer, failures):
                    enter(*self._peer(peer, row, first), first)
        return entries

    def _peer(self, peer: str, row: Row, checker: Checker) -> tuple[str, backends.Contender]:
        if peer == FA4:
            return peer, flash4.contender(self.folder / "peers", row.label, checker.problem)
        winners, call = backends.best(checker.problem, checker, backends.ALL if peer == TORCH else (CUDNN,))
        return f"{peer} ({winners})" if peer == TORCH else peer, call


def _finished(call: Callable[[], graphs.T]) -> graphs.T:
    result = call()
    torch.cuda.current_stream().synchronize()
    return result


@contextlib.contextmanager
def _recorded(row: Row, name: str, failures: dict[str, str]) -> Iterator[None]:
    """A contender's error costs only its own figure, unless it leaves the process with no GPU."""
    try:
        yield
    except Exception as error:
        failures[f"{row.label}: {name}"] = cause = shelter.described(error)
        print(f"{row.label}: {name} failed: {cause}", flush=True)
        if not shelter.has_gpu():
            if name == FA4:  # nearly all of its rows have one kernel
                failures[name] = f"it faulted on {row.label}, and was left out from there on"
            raise
