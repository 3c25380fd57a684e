"""Timing from CUDA graphs, with the GPU to ourselves or with some of its SMs held by other streams."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from benchmarks.workloads.case import HELD, HELD_SMS
from fmhagen.bench import timing
from fmhagen.runtime.errors import KernelError

CYCLES_A_SECOND = 2e9  # no H100 is clocked higher, so a sleep is never shorter than was meant
HOST_SECONDS = 0.01  # for the host to launch what is to run beside the sleeps
HOLDS = (3, 8, 20)  # each attempt's length, in multiples of the time alone

T = TypeVar("T")


def replay_of(call: timing.Contender, method: timing.Method) -> timing.Contender:
    """Contenders are captured one by one, so that one that cannot be does not take the others with it."""
    gc.disable()  # to collect an old graph during a capture would spoil the capture
    try:
        replay: timing.Contender = timing._graph_of(call, method.graph_calls).replay
    finally:
        gc.enable()
    replay()
    torch.cuda.synchronize()
    return replay


def compare(replays: Mapping[str, timing.Contender], method: timing.Method) -> dict[str, float]:
    """Seconds per call."""
    seconds = timing.compare(replays, replace(method, graph_calls=0))
    return {name: taken / method.graph_calls for name, taken in seconds.items()}


def compare_held(replays: Mapping[str, timing.Contender], method: timing.Method) -> dict[str, float]:
    """As `compare`, with a second figure for each, taken while SMs are held. A burst is one replay."""
    samples: dict[str, list[float]] = {name + suffix: [] for name in replays for suffix in ("", HELD)}
    order = list(replays)
    for _ in range(method.rounds):
        for name in order:

            def burst(replay: timing.Contender = replays[name]) -> float:
                return timing.seconds_per_call(replay, 1)

            time.sleep(method.rest_seconds)
            samples[name].append(alone := burst())
            time.sleep(method.rest_seconds)
            samples[name + HELD].append(while_held(burst, 2 * alone))  # an untimed replay goes first
        order = order[1:] + order[:1]
    return {name: statistics.median(seconds) / method.graph_calls for name, seconds in samples.items()}


def while_held(work: Callable[[], T], seconds_alone: float) -> T:
    """Do work, which must wait for its own stream and no other, while a thread sleeps on each of some SMs.

    The sleeps must outlast it. That also shows that it ran beside them, and was not queued behind one.
    """
    torch.cuda._sleep(1)  # the first launch loads the kernel
    for multiple in HOLDS:
        streams = [torch.cuda.Stream() for _ in range(HELD_SMS)]
        torch.cuda.synchronize()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(int((HOST_SECONDS + multiple * seconds_alone) * CYCLES_A_SECOND))
        result = work()
        outlasted = not any(stream.query() for stream in streams)
        torch.cuda.synchronize()
        if outlasted:
            return result
    raise KernelError(f"it did not end while {HELD_SMS} SMs were held for {HOLDS[-1]} times its usual time")
