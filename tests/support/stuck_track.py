"""A track that hangs. It is a module of its own so that a worker process can import it quickly."""

import os
import time


def hang(pipe, *settings):
    """Writes a line to the pipe, and holds it open."""
    os.write(os.open(pipe, os.O_WRONLY), b"\n")
    time.sleep(100)
