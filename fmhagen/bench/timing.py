"""A GPU's power state moves its speed by a tenth or more, so contenders are only ever timed in turn, in one run."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

Contender = Callable[[], object]


@dataclass(frozen=True)
class Method:
    rounds: int = 5
    burst_seconds: float = 0.03
    rest_seconds: float = 0.07  # before every burst, so that no contender inherits the heat of another
    graph_calls: int = 0  # for calls so short that the host cannot keep up: how many go into a CUDA graph


BURSTS = Method()
SUSTAINED = Method(rounds=3, burst_seconds=0.7, rest_seconds=0.0)

DECODE = Method(graph_calls=8)


def compare(contenders: Mapping[str, Contender], method: Method = BURSTS) -> dict[str, float]:
    """Seconds per call for each contender: the median over rounds, in each of which all run one burst."""
    if method.graph_calls:
        graphs = {name: _graph_of(call, method.graph_calls).replay for name, call in contenders.items()}
        seconds = compare(graphs, replace(method, graph_calls=0))
        return {name: taken / method.graph_calls for name, taken in seconds.items()}
    calls = {name: math.ceil(method.burst_seconds / seconds_per_call(call, 1)) for name, call in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(method.rounds):
        for name in order:
            time.sleep(method.rest_seconds)
            samples[name].append(seconds_per_call(contenders[name], calls[name]))
        order = order[1:] + order[:1]  # nobody always goes first
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def seconds_per_call(call: Contender, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # untimed: it hides the time that the host takes to queue the next
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def _graph_of(call: Contender, calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        call()  # libraries set themselves up for a new stream on its first use
        graph.capture_begin()
        try:
            for _ in range(calls):
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph
