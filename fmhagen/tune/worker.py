"""Runs an object's methods in a child process. After a kernel faults or hangs, its process can run no other."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from fmhagen.runtime.errors import KernelError

TIME_LIMIT = 120  # seconds for one call


class Worker:
    """`make()` builds the object in the child. A call that fails raises KernelError, and the next gets a new child."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._child: tuple[BaseProcess, Connection] | None = None

    def start(self) -> Connection:
        if not self._child:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._make, theirs), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
            self._answer(ours)
        return self._child[1]

    def call(self, method: str, *arguments: object) -> Any:
        return self._answer(self.start(), (method, arguments))

    def close(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            process.kill()
            process.join()
            connection.close()

    def _answer(self, connection: Connection, request: object = None) -> Any:
        try:
            if request:
                connection.send(request)
            fault, result = connection.recv() if connection.poll(TIME_LIMIT) else (f"hung for {TIME_LIMIT} s", None)
        except (EOFError, ConnectionError):
            fault = "crashed its process"
        if fault:
            self.close()
            raise KernelError(fault)
        return result


def _end_with_parent() -> None:
    """A parent that a signal ends closes nothing, and a kernel that hangs would keep the GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(make: Callable[[], object], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        served = make()
        connection.send((None, None))
        while True:
            method, arguments = connection.recv()
            connection.send((None, getattr(served, method)(*arguments)))
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        connection.send((str(error).strip() or type(error).__name__, None))
