"""Torch's fused backends on a problem. They take no pages, so each group of equal lengths gets a dense call."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.backward import shelter
from benchmarks.workloads import graphs
from benchmarks.workloads.check import Checker, Output
from benchmarks.workloads.problem import Problem
from fmhagen.bench import timing
from fmhagen.bench.workload import BACKENDS, sdpa
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Mask
from fmhagen.verify.inputs import Inputs

VARLEN = "varlen flash"
ALL = (*BACKENDS, VARLEN)
RACE = timing.Method(rounds=3, burst_seconds=0.002, rest_seconds=0.0, graph_calls=4)

Contender = Callable[[], Output]
GroupCall = Callable[[], dict[int, Tensor]]
Entrant = TypeVar("Entrant", bound=Contender)


def best(problem: Problem, checker: Checker, names: Collection[str] = ALL) -> tuple[str, Contender]:
    """The fastest right backend for each group, and their names."""
    case = problem.case
    if case.layout == "ragged":
        entrants: dict[str, Contender] = {VARLEN: _varlen_flash(problem)} if VARLEN in names else {}
        if len(case.groups) == 1:
            entrants.update(_dense_calls(problem, 0, names))
        return _fastest(entrants, checker)
    used = [index for index, group in enumerate(case.groups) if group.queries]
    winners = [_fastest(_dense_calls(problem, index, names), checker) for index in used]

    def call() -> dict[int, Tensor]:
        return {index: out for _, winner in winners for index, out in winner().items()}

    return " + ".join(dict.fromkeys(name for name, _ in winners)), call


def _fastest(entrants: Mapping[str, Entrant], checker: Checker) -> tuple[str, Entrant]:
    replays, refusals = {}, {}
    for name, call in entrants.items():
        try:
            with warnings.catch_warnings(action="ignore"):  # a refusal comes with a warning for each other backend
                if misses := checker.misses(call()):
                    raise KernelError(misses[0])
            replays[name] = graphs.replay_of(call, RACE)
        except Exception as error:
            if not shelter.has_gpu():
                raise
            refusals[name] = shelter.described(error)
    if not replays:
        raise KernelError(f"no backend of torch gives the right result: {refusals or 'all refuse'}")
    seconds = graphs.compare(replays, RACE) if len(replays) > 1 else dict.fromkeys(replays, 0.0)
    winner = min(seconds, key=seconds.__getitem__)
    return winner, entrants[winner]


def _dense_calls(problem: Problem, index: int, names: Collection[str]) -> dict[str, GroupCall]:
    inputs, causal, (_, queries, keys) = problem.unpaged(index), problem.case.causal, problem.case.groups[index]
    mask, offset = Mask(right=0 if causal else None), causal and 1 < queries < keys

    def call_of(backend: SDPBackend) -> GroupCall | None:
        call = _bottom_right(backend, inputs) if offset else sdpa(backend, inputs, mask)
        return (lambda: {index: cast(Tensor, call())}) if call else None

    return {name: call for name, backend in BACKENDS.items() if name in names and (call := call_of(backend))}


def _bottom_right(backend: SDPBackend, inputs: Inputs) -> Callable[[], Tensor]:
    """SDPA's causal mask is top-left. Flash's own operator aligns it bottom-right, and the rest are given a bias."""
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    if backend == SDPBackend.FLASH_ATTENTION:
        return lambda: torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0].transpose(1, 2)
    queries, keys, grouped = q.shape[2], k.shape[2], q.shape[1] != k.shape[1]
    bias = q.new_full((queries, keys), -torch.inf).triu(keys - queries + 1)[None, None]

    def call() -> Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, enable_gqa=grouped)
        return out.transpose(1, 2)

    return call


def _varlen_flash(problem: Problem) -> Contender:
    case, starts = problem.case, (problem.lengths["cu_seqlens_q"], problem.lengths["cu_seqlens_k"])
    arguments = (problem.q, problem.k, problem.v, *starts, max(case.query_counts), max(case.key_counts))
    options = {"dropout_p": 0.0, "is_causal": case.causal, "return_debug_mask": False}
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, **options)[0]
