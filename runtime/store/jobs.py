"""Compiles many kernels at once."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from fmhagen.runtime.errors import file_errors
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.scratch import scratch
from fmhagen.runtime.store.target import Target

Result = TypeVar("Result")


@contextlib.contextmanager
def on_every_core(job: Callable[[Target, Path], Result], targets: Iterable[Target]) -> Iterator[list[Future[Result]]]:
    """Gives a future of `job(target, folder)` for each target. The jobs make their scratch folders in `folder`."""
    compiler.dsl_version()  # it would fail for every target alike
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # each thread waits on a child process
    with pool, scratch() as folder:  # the children end first, so that Ctrl-C waits for none
        try:
            yield [pool.submit(job, target, folder) for target in targets]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def workdir_for(target: Target, within: Path | None) -> Iterator[Path]:
    with (
        scratch(within) as workdir,
        file_errors(f"compile {target} in {workdir}", "make room there, or set TMPDIR to another folder"),
    ):
        yield workdir
