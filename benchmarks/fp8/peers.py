"""The FP8 peers, compiled for each shape. On Hopper they round P to e4m3, and give e4m3 in units of `v_scale`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.grid import CUDNN
from benchmarks.masks.rows import FLEX
from benchmarks.workloads.case import Case
from benchmarks.workloads.problem import Problem

P_SCALE = 256.0
FLEX_BLOCKS = {  # the fastest of six for each head dim
    128: {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 4, "num_stages": 2},
    256: {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8, "num_stages": 3},
}

Attend = Callable[[], Tensor]


def cudnn_sdpa(problem: Problem) -> Attend:
    scales = [problem.lengths[f"{name}_scale"] for name in "qkv"]
    p_scale = torch.full_like(scales[-1], P_SCALE)
    given = [problem.q, problem.k, problem.v, *scales, 1 / p_scale, p_scale, 1 / scales[-1]]
    execute = _cudnn_graph(problem.case, problem.q.device)

    def call() -> Tensor:
        execute(*given, out := torch.empty_like(problem.q))
        return out

    return call


@functools.cache
def _cudnn_graph(case: Case, device: torch.device) -> Callable[..., None]:
    """Takes Q, K, V, the six scales of `sdpa_fp8` and the output."""
    import cudnn

    handle, fp32, fp8 = cudnn.create_handle(), cudnn.data_type.FLOAT, cudnn.data_type.FP8_E4M3
    graph = cudnn.pygraph(io_data_type=fp8, intermediate_data_type=fp32, compute_data_type=fp32, handle=handle)
    shapes, ones = Problem.of(case, torch.device("meta")), [1] * 4
    views = [each.transpose(1, 2) for each in (shapes.q, shapes.k, shapes.v)]
    inputs = [graph.tensor(list(each.shape), list(each.stride()), fp8) for each in views]
    inputs += [graph.tensor(ones, ones, fp32) for _ in range(6)]
    options = {"attn_scale": case.head_dim**-0.5, "use_causal_mask": case.causal, "generate_stats": False}
    out, _, *peaks = graph.sdpa_fp8(*inputs, **options)
    out.set_output(True).set_dim(list(views[0].shape)).set_stride(list(views[0].stride())).set_data_type(fp8)
    for peak in peaks:
        peak.set_output(True).set_dim(ones).set_stride(ones).set_data_type(fp32)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    unread = {peak: torch.zeros(1, device=device) for peak in peaks}
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=device)

    def execute(*tensors: Tensor) -> None:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(dict(zip([*inputs, out], tensors, strict=True)) | unread, workspace, handle=handle)

    return execute


def flex(problem: Problem) -> Attend:
    """V is transposed and the block mask built outside the timing."""
    case, scales = problem.case, problem.lengths
    q, k, v = (each.transpose(1, 2) for each in (problem.q, problem.k, problem.v))
    scale = float(scales["q_scale"] * scales["k_scale"]) * case.head_dim**-0.5
    attend, mask = _compiled_flex(case, q.device)
    options = {"block_mask": mask, "scale": scale, "kernel_options": FLEX_BLOCKS[case.head_dim]}
    v = v.mT.contiguous().mT
    return lambda: attend(q, k, v, **options).transpose(1, 2)


@functools.cache
def _compiled_flex(case: Case, device: torch.device) -> tuple[Callable[..., Tensor], Any]:
    import torch._inductor.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._inductor.config.compile_threads = 1  # the other cores have rows of their own
    _, queries, keys = case.groups[0]
    mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, queries, keys, device) if case.causal else None
    return torch.compile(flex_attention, dynamic=False, fullgraph=True), mask


CONTENDERS = {CUDNN: cudnn_sdpa, FLEX: flex}
