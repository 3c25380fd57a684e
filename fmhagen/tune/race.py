"""Compiles the candidates, times each alone, and lets the best few take turns for the win."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store import lints
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.tune.candidates import Candidate
from fmhagen.tune.worker import Worker

FINALISTS = 3
HEAT_ROUNDS, FINAL_ROUNDS = 3, 7
MARGIN = 1.01  # a smaller gain over the spec as it is may be noise


@dataclass(frozen=True)
class Result:
    candidate: Candidate
    seconds: float
    speedup: float | None = None  # over the spec as it is, if that ran


def compile_all(field: Sequence[Candidate], bundle: Bundle) -> list[Candidate]:
    """Those that compile."""
    compiled = []
    with bundle.compiling(candidate.target for candidate in field) as jobs:
        for number, job in enumerate(jobs):
            try:
                spills = (entry := job.result()).spill_bytes
                _progress(field, number, f"compiled, {spills} bytes of spills" if spills else "compiled")
                if others := lints.report(entry.lints, field[number].target.module.constants)[1]:
                    print(others, file=sys.stderr)
                compiled.append(field[number])
            except KernelError as error:
                _progress(field, number, _failure(error))
    return compiled


def heats(field: Sequence[Candidate], bundle: Bundle, track: Worker) -> list[Result]:
    """Those that are right, the fastest first."""
    results = []
    for number, candidate in enumerate(field):
        try:
            if candidate.target.key not in bundle.entries():
                raise KernelError("it is not in the bundle: compile with the same spec, --limit and fmhagen")
            _require_right(track, candidate, every_case=False)
            results.append(Result(candidate, *track.call("seconds", [candidate.target], HEAT_ROUNDS)))
            _progress(field, number, duration(results[-1].seconds))
        except KernelError as error:
            _progress(field, number, _failure(error))
    return sorted(results, key=lambda result: result.seconds)


def final(results: Sequence[Result], track: Worker) -> Result:
    """The card's power state drifts between heats, so the best are timed again in turn, with the spec as it is."""
    if not results:
        raise KernelError("no candidate compiled, ran and was right")
    field = [result.candidate for place, result in enumerate(results) if place < FINALISTS or _is_given(result)]
    times = track.call("seconds", [candidate.target for candidate in field], FINAL_ROUNDS)
    given = next((taken for candidate, taken in zip(field, times, strict=True) if not candidate.settings), None)
    finishers = [
        Result(candidate, taken, given and given / taken) for candidate, taken in zip(field, times, strict=True)
    ]
    for number, result in enumerate(finishers):
        _progress(field, number, duration(result.seconds))
    best = min(finishers, key=lambda result: result.seconds / (MARGIN if _is_given(result) else 1))
    try:
        _require_right(track, best.candidate, every_case=True)
    except KernelError as error:
        print(f"{best.candidate}: {_failure(error)}", flush=True)
        return final([result for result in results if result.candidate is not best.candidate], track)
    return best


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us"


def _is_given(result: Result) -> bool:
    return not result.candidate.settings


def _require_right(track: Worker, candidate: Candidate, every_case: bool) -> None:
    if misses := track.call("misses", candidate.target, every_case):
        raise KernelError(f"wrong result: {misses[0]}")


def _failure(error: KernelError) -> str:
    return f"FAILED: {str(error).splitlines()[0]}"


def _progress(field: Sequence[Candidate], number: int, outcome: str) -> None:
    count, width = str(len(field)), max(len(str(candidate)) for candidate in field)
    print(f"  [{number + 1:{len(count)}}/{count}] {field[number]!s:{width}}  {outcome}", flush=True)
