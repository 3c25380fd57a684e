"""Runs a benchmark's steps so that one that fails, faults or hangs costs only its own figures.

A fault leaves a process with no GPU, so the steps run in a child, and a new child takes up the rest.
"""

import multiprocessing
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Final

import torch

from benchmarks.results import Results
from fmhagen.runtime.errors import KernelError

STEP_SECONDS = 30
MOST_PROCESSES = 4
START_METHOD: Final = "spawn"  # a forked child cannot use a GPU that its parent has looked at

Steps = Mapping[str, Callable[[Results], str]]
"""By label. Each adds its figures to the results, and gives a line to print."""


def run(steps: Steps, start: Callable[[], Results], path: Path, processes: int = MOST_PROCESSES) -> Results:
    """`path` has the results so far after every step."""
    path.unlink(missing_ok=True)
    for _ in range(processes):
        child = multiprocessing.get_context(START_METHOD).Process(target=_work, args=(steps, start, path))
        child.start()
        child.join()
        if not path.exists():
            raise KernelError("the benchmark could not start")
        results = Results.model_validate_json(path.read_bytes())
        if child.exitcode and (pending := _pending(steps, results)):
            hung = child.exitcode == -signal.SIGALRM
            cause = f"it took over {STEP_SECONDS} s" if hung else f"its process ended with status {child.exitcode}"
            _fail(results, pending[0], cause)
            _save(results, path)
        if not _pending(steps, results):
            return results
    results.failures |= dict.fromkeys(_pending(steps, results), f"{processes} processes were lost before it")
    _save(results, path)
    return results


def described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def _work(steps: Steps, start: Callable[[], Results], path: Path) -> None:
    results = Results.model_validate_json(path.read_bytes()) if path.exists() else start()
    _save(results, path)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # it ends a process that waits in the driver, as no handler could
    for label in _pending(steps, results):
        signal.alarm(STEP_SECONDS)
        try:
            print(steps[label](results), flush=True)
        except Exception as error:
            _fail(results, label, described(error))
        _save(results, path)
        if label in results.failures and not has_gpu():
            break
    signal.alarm(0)


def has_gpu() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _pending(steps: Steps, results: Results) -> list[str]:
    return [label for label in steps if label not in {*results.rows, *results.studies, *results.failures}]


def _fail(results: Results, label: str, cause: str) -> None:
    results.failures[label] = cause
    print(f"{label} failed: {cause}", flush=True)


def _save(results: Results, path: Path) -> None:
    path.write_text(results.model_dump_json(indent=2) + "\n")
