"""A row's tensors in bf16, and as each contender stores them."""

from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.fp8.rows import BF16, CACHE, E5M2, FP16, Row
from benchmarks.workloads.problem import Problem

E4M3 = torch.float8_e4m3fn
TYPES = {  # of Q, and of K and V. Any other contender has e4m3 throughout
    BF16: (torch.bfloat16, torch.bfloat16),
    CACHE: (torch.bfloat16, E4M3),
    E5M2: (torch.bfloat16, torch.float8_e5m2),
    FP16: (torch.float16, E4M3),
}
OUTLIER_SHARE, OUTLIER_SIZE = 1e-3, 10


def original(row: Row, device: torch.device) -> Problem:
    problem = Problem.of(row.case, device)
    if row.padded:
        problem.lengths["seqlens_k"] = torch.tensor(row.case.key_counts, dtype=torch.int32).to(device)
    if row.values == "outliers":
        torch.manual_seed(1)
        for each in (problem.q, problem.k, problem.v):
            each += OUTLIER_SIZE * torch.randn_like(each) * (torch.rand_like(each, dtype=torch.float32) < OUTLIER_SHARE)
    if row.values == "V of mean 1":
        problem.v.add_(1)
    return problem


def stored(problem: Problem, contender: str) -> Problem:
    """With a scale for each FP8 tensor among its keywords."""
    q_type, kv_type = TYPES.get(contender, (E4M3, E4M3))
    (q, q_scale), (k, k_scale) = _quantised(problem.q, q_type), _quantised(problem.k, kv_type)
    v, v_scale = (k[..., : problem.case.v_in_k], k_scale) if problem.case.v_in_k else _quantised(problem.v, kv_type)
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    return Problem(problem.case, q, k, v, problem.lengths | {n: s for n, s in scales.items() if s is not None})


def dequantised(problem: Problem) -> Problem:
    """What a stored problem stands for, in the type of our output."""
    dtype = torch.float16 if problem.q.dtype == torch.float16 else torch.bfloat16
    keywords = dict(problem.lengths)

    def widened(tensor: Tensor, name: str) -> Tensor:
        return tensor.to(dtype).mul_(keywords.pop(name)) if name in keywords else tensor

    q, k, v = widened(problem.q, "q_scale"), widened(problem.k, "k_scale"), widened(problem.v, "v_scale")
    return replace(problem, q=q, k=k, v=v, lengths=keywords)


def _quantised(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The scale is the least power of two that fits the tensor in, so the dequantised values are exact in 16 bits."""
    if dtype.itemsize > 1:
        return tensor.to(dtype), None
    scale = (tensor.abs().amax().float() / torch.finfo(dtype).max).log2().ceil().exp2()
    return (tensor / scale).to(dtype), scale.view(1)
