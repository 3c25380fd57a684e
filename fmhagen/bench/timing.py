"""A GPU's power state moves its speed by a tenth or more, so contenders are only ever timed in turn, in one run."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Contender = Callable[[], object]


@dataclass(frozen=True)
class Method:
    rounds: int = 5
    burst_seconds: float = 0.03
    rest_seconds: float = 0.07  # before every burst, so that no contender inherits the heat of another


BURSTS = Method()
SUSTAINED = Method(rounds=3, burst_seconds=0.7, rest_seconds=0.0)


def compare(contenders: Mapping[str, Contender], method: Method = BURSTS) -> dict[str, float]:
    """Seconds per call for each contender: the median over rounds, in each of which all run one burst."""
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
