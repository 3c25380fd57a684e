"""The error for everything that stands between a valid spec and a running kernel."""


class KernelError(RuntimeError):
    """A kernel cannot be compiled, found or run on this machine. The message says why, and what to do."""
