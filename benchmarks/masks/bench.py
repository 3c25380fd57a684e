"""Checks and times rows, in one process."""

import contextlib
import functools
import gc
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fmhagen
from benchmarks.backward import shelter
from benchmarks.grid import GEMM, OURS
from benchmarks.masks import peers
from benchmarks.masks.check import Checker
from benchmarks.masks.problem import Problem
from benchmarks.masks.results import Figure, Measured
from benchmarks.masks.rows import BACKENDS, FLEX, RAGGED, Row
from benchmarks.measure import GEMM_FLOPS, gemm_contender
from fmhagen.bench import timing
from fmhagen.runtime.errors import KernelError

# The same share of rest as the dense benchmark has, in shorter turns.
METHOD = timing.Method(rounds=3, burst_seconds=0.006, rest_seconds=0.014)


@dataclass(frozen=True)
class Entry:
    """A contender in one direction, which has been checked."""

    call: Callable[[], Any]
    work: float
    misses: list[str]


class Bench:
    """On a GPU, the current stream must be one that can be captured: a backward runs on its forward's stream."""

    def __init__(self, device: torch.device, with_peers: bool) -> None:
        self._device, self._with_peers = device, with_peers
        self._checkers: dict[Row, Checker] = {}
        self._flex: dict[Row, peers.Flex] = {}
        self._lost: dict[Row, str] = {}  # why a peer could not be compiled

    def warm(self, row: Row, deadline: float) -> None:
        """All that is slow the first time and runs no kernel of ours. `deadline` is a time.time()."""
        problem = Problem.of(row, self._device)
        self._checkers[row] = Checker(problem)
        fmhagen.spec_for(*problem.operands, arch="sm_90a", **problem.options)
        for name in self._peers(row):
            try:
                with until(deadline), warnings.catch_warnings(action="ignore"):
                    if name == FLEX:
                        self._flex[row] = peers.Flex(problem)
                    if name != RAGGED:
                        for enter in self._entrants(name, problem).values():
                            enter()
            except Exception as error:
                if name == FLEX:
                    self._lost[row] = shelter.described(error)

    def measure(self, row: Row) -> Measured:
        """A contender's error costs only its own figure, unless it leaves the process with no GPU."""
        problem, measured = Problem.of(row, self._device), Measured()
        if row not in self._checkers:
            self._checkers[row] = Checker(problem)
        for direction in row.directions:
            calls, entries, figures = {}, {}, {}
            for name in (OURS, *self._peers(row)):
                with self._recorded(measured, name, direction):
                    if enter := self._entrants(name, problem).get(direction):
                        entries[name] = entry = enter()  # a graph does not keep its inputs alive
                        scratch, replay = scratch_of(entry.call), replay_of(entry.call)
                        calls[name] = replay or entry.call
                        figures[name] = functools.partial(
                            Figure, work=entry.work, misses=entry.misses, graphed=bool(replay), scratch_bytes=scratch
                        )
                if measured.failures and not self.works():
                    return measured
            seconds = timing.compare(calls, METHOD)
            measured.figures[direction] = {name: figure(seconds=seconds[name]) for name, figure in figures.items()}
        del self._checkers[row]
        return measured

    def works(self) -> bool:
        return self._device.type != "cuda" or shelter.has_gpu()

    def _peers(self, row: Row) -> tuple[str, ...]:
        return tuple(name for name in row.peers if self._with_peers or name in (RAGGED, GEMM))

    def _entrants(self, name: str, problem: Problem) -> dict[str, Callable[[], Entry]]:
        """By direction. A backward reuses its forward's block mask."""
        if name == GEMM:
            return dict.fromkeys(problem.row.directions, lambda: Entry(gemm_contender()[GEMM], GEMM_FLOPS, []))
        steps = {"forward": _forward, "backward": _backward}
        checker = self._checkers[problem.row]
        return {
            each: functools.partial(steps[each], functools.partial(self._attend, name), problem, checker)
            for each in problem.row.directions
        }

    def _attend(self, name: str, problem: Problem) -> peers.Attend:
        row = problem.row
        if name == FLEX:
            if cause := self._lost.get(row):
                raise KernelError(cause)
            if row not in self._flex:
                raise KernelError("it did not compile in time")
            return self._flex[row].prebuilt(problem)
        return problem.ours if name == OURS else peers.ragged(problem) if name == RAGGED else peers.sdpa(name, problem)

    @contextlib.contextmanager
    def _recorded(self, measured: Measured, name: str, direction: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # a refusal comes with a warning for each other backend
                yield
        except Exception as error:
            refused = name in BACKENDS and type(error) is RuntimeError and self.works()
            (measured.refusals if refused else measured.failures)[f"{name}, {direction}"] = shelter.described(error)


def call_on_meta(row: Row) -> None:
    problem = Problem.of(row, torch.device("meta"))
    for attend in (problem.ours, *([peers.ragged(problem)] if RAGGED in row.peers else [])):
        attend()


def _forward(make: Callable[[Problem], peers.Attend], problem: Problem, checker: Checker) -> Entry:
    attend = make(problem)
    return Entry(attend, checker.flops["forward"], checker.misses(attend()))


def _backward(make: Callable[[Problem], peers.Attend], problem: Problem, checker: Checker) -> Entry:
    out = make(problem)()

    def call(d_out: Tensor = problem.d_out) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, list(problem.leaves.values()), d_out, retain_graph=True)

    gradients = dict(zip(problem.leaves, call(checker.sparse(problem.d_out)), strict=True))
    return Entry(call, checker.flops["backward"], checker.gradient_misses(gradients))


def scratch_of(call: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    results = call()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return scratch


def replay_of(call: Callable[[], Any]) -> timing.Contender | None:
    """None if the call cannot be captured."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    gc.disable()  # to collect an old graph during a capture would spoil the capture
    try:
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    except RuntimeError:
        return None
    finally:
        gc.enable()
    replay: timing.Contender = graph.replay
    return replay


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise TimeoutError("it did not compile in time")

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 1e-3))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
