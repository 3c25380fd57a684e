"""Processes that warm up their rows all at once, and then time them one at a time.

So FlexAttention compiles on many cores before any timing, and a row that faults or hangs costs only its own figures.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Final, Protocol

from benchmarks.masks.results import Measured, Results

WARM_SHARE = 0.6  # of a run's time, after which a compilation is given up
START_SECONDS = 30  # for a process that replaces a lost one
GRACE_SECONDS = 3  # for a process to say so
ROW_SECONDS = 12
START_METHOD: Final = "spawn"


class Row(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def team(self) -> str: ...


Serve = Callable[[Connection, Sequence[Any], float], None]
"""Warms the rows until a time.time(), and sends empty Results. To each row that it is then sent, it answers with its
Measured and whether it can go on."""


def serve_from(
    package: str, folder: Path, with_peers: bool, pipe: Connection, rows: Sequence[Row], deadline: float
) -> None:
    """A Serve, given its first three arguments."""
    from benchmarks.masks import worker  # imports torch, which the process that starts the others need not wait for

    worker.serve(package, folder, with_peers, pipe, rows, deadline)


class _Worker:
    def __init__(self, serve: Serve, rows: Sequence[Row], deadline: float) -> None:
        context = multiprocessing.get_context(START_METHOD)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, rows, deadline), daemon=True)
        self.process.start()
        theirs.close()

    def answer(self, deadline: float) -> Any:
        """None if there is none by then, and the process is ended."""
        with contextlib.suppress(EOFError, ConnectionError):
            if self.pipe.poll(max(deadline - time.time(), 0)):
                return self.pipe.recv()
        self.end()
        return None

    def end(self) -> None:
        self.process.kill()
        self.process.join()


def measure(rows: Sequence[Row], serve: Serve, seconds: float) -> Iterator[Results]:
    """The results so far, after each row. Rows that are not reached in so many seconds fail."""
    start, results = time.time(), Results()
    warm = start + WARM_SHARE * seconds
    teams = {row.team: [each for each in rows if each.team == row.team] for row in rows}
    workers = {team: _Worker(serve, own, warm) for team, own in teams.items()}
    try:
        for worker in workers.values():
            results = worker.answer(warm + GRACE_SECONDS) or results
        print(f"{len(workers)} processes warmed up in {time.time() - start:.0f} s", flush=True)
        for row in rows:
            if time.time() > start + seconds:
                results.rows[row.label] = Measured(failures={"all": f"it was not reached in {seconds:g} s"})
            else:
                results.rows[row.label] = _measured(row, _worker_for(row, workers, serve))
            yield results
    finally:
        for worker in workers.values():
            worker.process.kill()
        for worker in workers.values():
            worker.process.join()


def _worker_for(row: Row, workers: dict[str, _Worker], serve: Serve) -> _Worker:
    """Its own, or else any that is left, or else a new one."""
    if living := [each for each in (workers[row.team], *workers.values()) if each.process.is_alive()]:
        return living[0]
    workers[row.team] = _Worker(serve, (), 0)
    workers[row.team].answer(time.time() + START_SECONDS)
    return workers[row.team]


def _measured(row: Row, worker: _Worker) -> Measured:
    with contextlib.suppress(ConnectionError):
        worker.pipe.send(row)
    lost = Measured(failures={"all": f"its process ended, or took over {ROW_SECONDS} s"})
    measured, goes_on = worker.answer(time.time() + ROW_SECONDS) or (lost, False)
    if not goes_on:
        worker.end()
    return measured
