"""Checks and times rows, or measures their errors, in one process."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.backward import shelter
from benchmarks.fp8 import peers
from benchmarks.fp8.problem import dequantised, original, stored
from benchmarks.fp8.rows import PEERS, THROUGHOUT, Row
from benchmarks.masks.bench import until
from benchmarks.masks.results import Figure, Measured
from benchmarks.workloads import graphs
from benchmarks.workloads.check import Checker
from benchmarks.workloads.problem import Problem
from fmhagen.bench import timing
from fmhagen.runtime.errors import KernelError
from fmhagen.verify import reference

# The same share of rest as the dense benchmark has, in shorter turns.
METHOD = timing.Method(burst_seconds=0.009, rest_seconds=0.021, graph_calls=8)
LONG_METHOD = replace(METHOD, graph_calls=1)  # for calls of milliseconds
PEER_LIMIT = 0.075  # twice the relative error that rounding both P and the output to e4m3 makes
JUDGED_QUERIES = 128


class Bench:
    def __init__(self, device: torch.device, with_peers: bool) -> None:
        self._device, self._with_peers = device, with_peers
        self._unready: dict[tuple[Row, str], str | None] = {}  # why a peer could not be compiled

    def warm(self, row: Row, deadline: float) -> None:
        """Derives our kernels' specs, and compiles the peers. `deadline` is a time.time()."""
        call_on_meta(row)
        for name in PEERS if self._with_peers and row.has_peers else ():
            try:
                with until(deadline):
                    _call(name, stored(original(row, self._device), name))()
                self._unready[row, name] = None
            except Exception as error:
                self._unready[row, name] = shelter.described(error)

    def measure(self, row: Row) -> Measured:
        """A contender's error costs only its own figure, unless it leaves the process with no GPU."""
        problem, measured = original(row, self._device), Measured()
        method = LONG_METHOD if row.has_peers else METHOD
        calls, replays, misses = {}, {}, {}
        for name in row.ours + PEERS * (self._with_peers and row.has_peers):
            try:
                if name in PEERS and (cause := self._unready.get((row, name), "it did not compile in time")):
                    raise KernelError(cause)
                given = stored(problem, name)
                calls[name] = call = _call(name, given)  # a graph does not keep its inputs alive
                out = call().float() * given.lengths["v_scale"] if name in PEERS else call()
                if row.values:
                    measured.errors[name] = _error(out, problem), _error(out, dequantised(given))
                else:
                    misses[name] = _misses(name, out, dequantised(given))
                    replays[name] = graphs.replay_of(call, method)
            except Exception as error:
                measured.failures[f"{name}, forward"] = shelter.described(error)
                if not self.works():
                    return measured
        if replays:
            figure = functools.partial(Figure, work=row.case.flops, graphed=True)
            seconds = graphs.compare(replays, method)
            measured.figures["forward"] = {name: figure(seconds=seconds[name], misses=misses[name]) for name in replays}
        return measured

    def works(self) -> bool:
        return self._device.type != "cuda" or shelter.has_gpu()


def call_on_meta(row: Row) -> None:
    for name in row.ours:
        stored(original(row, torch.device("meta")), name).ours()


def _call(name: str, problem: Problem) -> peers.Attend:
    return peers.CONTENDERS[name](problem) if name in PEERS else problem.ours


def _misses(name: str, out: Tensor, problem: Problem) -> list[str]:
    checker = Checker(problem, late=True, fp8_weights=name == THROUGHOUT)
    if name in PEERS:
        rough = functools.partial(replace, relative_l2=PEER_LIMIT, largest_error=math.inf)
        checker.samples = [(i, s, rows, rough(right)) for i, s, rows, right in checker.samples]
    return checker.misses(out)


def _error(out: Tensor, problem: Problem) -> float:
    """Relative L2, against float64. The problem is dense and has no mask."""
    q, k, v = (each.double() for each in (problem.q[:, :JUDGED_QUERIES], problem.k, problem.v))
    right, *_ = reference.weighted(reference.scores_of(q, k, problem.case.head_dim**-0.5), v, None)
    return float((out[:, :JUDGED_QUERIES] - right).norm() / right.norm())
