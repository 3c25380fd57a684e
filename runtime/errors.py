"""The error for everything that stands between a valid spec and a running kernel."""

import contextlib
from collections.abc import Iterator


class KernelError(RuntimeError):
    """A kernel cannot be compiled, found or run on this machine. The message says why, and what to do."""


@contextlib.contextmanager
def file_errors(action: str, remedy: str = "") -> Iterator[None]:
    """Words an OSError as ours. `action` names the path, since the error of a failed write does not."""
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename and str(error.filename) not in action else ""
        raise KernelError(f"cannot {action} ({place}{error.strerror or error}){remedy and ': '}{remedy}") from None
