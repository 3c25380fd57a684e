"""Finds flex_attention's fastest blocks for Gemma 4's two kinds of layer.

Each candidate is compiled in a process of its own, all at once. They are then timed in turn.
"""

import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import transformers
from transformers.integrations.flex_attention import flex_attention_forward

from benchmarks.backward import shelter
from benchmarks.pytorch import TOKENS, block_masks
from fmhagen.bench.timing import seconds_per_call

DEVICE = "cuda"
COMPILE_SECONDS = 75
TIMING_SECONDS = 10
_FORWARD = ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps")
_BACKWARD = ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_stages", "num_warps")

Options = dict[str, int]


class Candidate(NamedTuple):
    head_dim: int
    forward: tuple[int, ...]
    backward: tuple[int, ...]

    @property
    def options(self) -> Options:
        forward = {f"fwd_{key}": value for key, value in zip(_FORWARD, self.forward, strict=True)}
        return forward | {f"bwd_{key}": value for key, value in zip(_BACKWARD, self.backward, strict=True)}


# The backward holds two tiles of max(N1, M2) rows, and streams two of max(M1, N2) rows for each stage. In 227 KB that
# allows 224 rows in all at head_dim 512, and 448 at 256. The first backward of each is torch 2.11's default.
CANDIDATES = [
    Candidate(256, (64, 32, 3, 4), (64, 64, 64, 64, 2, 4)),
    Candidate(256, (64, 32, 3, 4), (32, 64, 64, 32, 3, 8)),
    Candidate(256, (64, 64, 2, 4), (32, 64, 128, 32, 2, 8)),
    Candidate(256, (128, 64, 2, 8), (64, 64, 64, 64, 2, 8)),
    Candidate(256, (128, 32, 3, 8), (32, 32, 64, 32, 2, 4)),
    Candidate(512, (64, 32, 2, 8), (16, 16, 16, 16, 1, 4)),
    Candidate(512, (64, 32, 2, 8), (16, 16, 32, 32, 2, 4)),
    Candidate(512, (64, 32, 2, 8), (16, 32, 32, 16, 3, 8)),
    Candidate(512, (64, 32, 2, 8), (32, 32, 32, 32, 2, 8)),
    Candidate(512, (64, 32, 2, 8), (16, 32, 64, 16, 2, 8)),
    Candidate(512, (64, 32, 2, 8), (16, 64, 64, 16, 2, 8)),
]


def configure() -> None:
    """Each shape gets a kernel of its own, which another process finds in Triton's cache."""
    import torch._dynamo.config
    import torch._inductor.config

    torch._dynamo.config.automatic_dynamic_shapes = False
    torch._inductor.config.compile_threads = 1


class Search:
    """Compiling starts at once, and goes on while the caller does other things."""

    def __init__(self) -> None:
        context = multiprocessing.get_context(shelter.START_METHOD)
        self.deadline = time.monotonic() + COMPILE_SECONDS
        self.pipes: dict[Candidate, Connection] = {}
        self.processes = []
        for candidate in CANDIDATES:
            self.pipes[candidate], theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(candidate, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def best(self) -> dict[int, Options]:
        """By head dim, for those that have a candidate that runs: the fastest forward with the fastest backward."""
        ready = [each for each in self.pipes if self._answer(each, self.deadline - time.monotonic())]
        for candidate, process in zip(self.pipes, self.processes, strict=True):
            if candidate not in ready:
                process.kill()
        seconds = {}
        for candidate in ready:
            self.pipes[candidate].send("time it")
            if answer := self._answer(candidate, TIMING_SECONDS):
                seconds[candidate] = answer
                print(f"{candidate}: forward {answer[0] * 1e3:.2f} ms, backward {answer[1] * 1e3:.2f} ms", flush=True)
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        return fastest(seconds)

    def _answer(self, candidate: Candidate, timeout: float) -> Any:
        pipe = self.pipes[candidate]
        try:
            answer = pipe.recv() if pipe.poll(max(timeout, 0)) else "it took too long"
        except (EOFError, ConnectionError):
            answer = "its process ended"
        if isinstance(answer, str):
            print(f"{candidate} failed: {answer}", flush=True)
            return None
        return answer


def fastest(seconds: dict[Candidate, tuple[float, float]]) -> dict[int, Options]:
    best = {}
    for head_dim in {each.head_dim for each in seconds}:
        field = {each: times for each, times in seconds.items() if each.head_dim == head_dim}
        forward, backward = min(field, key=lambda each: field[each][0]), min(field, key=lambda each: field[each][1])
        best[head_dim] = Candidate(head_dim, forward.forward, backward.backward).options
    return best


def _serve(candidate: Candidate, pipe: Connection) -> None:
    try:
        forward, both = _calls(candidate)
        both()
        torch.cuda.synchronize()
        pipe.send(True)
        pipe.recv()
        forward_seconds = seconds_per_call(forward, 5)
        pipe.send((forward_seconds, seconds_per_call(both, 3) - forward_seconds))
    except Exception as error:
        pipe.send(shelter.described(error))


def _calls(candidate: Candidate) -> tuple[Any, Any]:
    """As one of the model's layers calls it."""
    configure()
    config, layer = transformers.Gemma4TextConfig(), torch.nn.Module()
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    leaves = [torch.randn(1, TOKENS, n, candidate.head_dim, dtype=torch.bfloat16, device=DEVICE) for n in heads]
    d_out = torch.randn_like(leaves[0].mul_(candidate.head_dim**-0.5))
    masks = block_masks(config.sliding_window, d_out)
    mask = masks["full_attention" if candidate.head_dim == 512 else "sliding_attention"]
    torch.cuda.empty_cache()  # making the masks takes gigabytes, in every process at once
    inputs = [leaf.requires_grad_().transpose(1, 2) for leaf in leaves]

    def forward() -> Any:
        return flex_attention_forward(layer, *inputs, mask, scaling=1.0, kernel_options=candidate.options)[0]

    return forward, lambda: torch.autograd.grad(forward(), inputs, d_out)
