"""Temporary folders, and the tools that run in them. Neither outlives this process, however it ends.

A signal handler would not do: a library may install none, and Python runs none while it waits for a GPU. So each folder
has a guard, a shell that leads the tools' process group and waits on a pipe from us.
"""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fmhagen.runtime.errors import file_errors

_GUARD = 'trap "" HUP INT TERM; read -r _; kill -s TERM -- -$$; command -p rm -rf -- "$1" 2> /dev/null'
_GROUPS: dict[Path, int] = {}  # the outermost folder first


@contextlib.contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """A new folder, hidden in `parent` or else in TMPDIR. Leaving it ends every tool that still runs anywhere in it."""
    with contextlib.ExitStack() as stack:
        with contextlib.nullcontext() if parent else file_errors("make a temporary folder", "set TMPDIR to another"):
            prefix = ".fmhagen-" if parent else "fmhagen-"
            made = tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(made)).resolve()
        with file_errors("run /bin/sh"):
            command = ["/bin/sh", "-c", _GUARD, "sh", str(folder)]
            guard = subprocess.Popen(command, cwd="/", stdin=subprocess.PIPE, process_group=0)
        stack.callback(guard.communicate, b"\n")  # a line, as a fork of this process may hold the pipe open
        _GROUPS[folder] = guard.pid
        stack.callback(_GROUPS.pop, folder)
        yield folder


def run_in(
    folder: Path, command: Sequence[str | Path], environment: Mapping[str, str], seconds: float
) -> subprocess.CompletedProcess[str]:
    """Run a tool, whose own temporary files go into the folder too."""
    with file_errors(f"run {command[0]}"):
        return subprocess.run(
            command,
            cwd=folder,
            env={**environment, "TMPDIR": str(folder)},
            process_group=next((group for top, group in _GROUPS.copy().items() if folder.is_relative_to(top)), None),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
