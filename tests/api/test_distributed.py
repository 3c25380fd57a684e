"""DTensors and the results of functional collectives, on two ranks that share a device."""

import contextlib
import datetime

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fmhagen
from tests.api.test_attention import problem, random
from tests.support.doubles import kernels_on_the_cpu

pytest_plugins = ["tests.support.doubles"]
sdpa = fmhagen.scaled_dot_product_attention


def spread(tensor, mesh, placement):
    return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)


def assert_is(found, whole, placement):
    assert (found.placements, found.shape) == ((placement,), whole.shape)
    assert torch.equal(found.to_local(), spread(whole, found.device_mesh, placement).to_local())


def by_batch_or_head(mesh, device, spec):
    for batch, heads_q, heads_kv, dim in [(2, 4, 2, 0), (2, 4, 2, 1), (3, 3, 3, 0), (3, 3, 3, 1), (1, 4, 1, 0)]:
        whole = [random(batch, heads, 70, 128, device=device) for heads in (heads_q, heads_kv, heads_kv)]
        with CommDebugMode() as traffic:
            out = sdpa(*(spread(tensor, mesh, Shard(dim)) for tensor in whole), enable_gqa=True)
        assert_is(out, sdpa(*whole, enable_gqa=True), Shard(dim))
        assert traffic.get_total_counts() == 0


def with_further_tensors(mesh, device, spec):
    arguments, _ = problem("padded cache", device)
    arguments["sinks"] = torch.randn(4, device=device)
    whole = fmhagen.attention(**arguments, return_lse=True)
    for dim, lse_dim in [(0, 0), (2, 1)]:
        placed = {
            name: spread(value, mesh, Shard(dim) if name in "qkv" else Replicate())
            for name, value in arguments.items()
            if name != "num_splits"
        }
        out, lse = fmhagen.attention(**placed, num_splits=3, return_lse=True)
        assert_is(out, whole[0], Shard(dim))
        assert_is(lse, whole[1], Shard(lse_dim))
    with pytest.raises(ValueError, match="q is a DTensor, so sinks must be one too"):
        fmhagen.attention(**placed | {"sinks": arguments["sinks"]})


def with_one_kv_head_and_a_loaded_kernel(mesh, device, spec):
    kernel, q, (k, v) = (
        fmhagen.load(spec),
        random(1, 70, 4, 128, device=device),
        random(2, 1, 90, 1, 128, device=device),
    )
    out = kernel(spread(q, mesh, Shard(2)), *(spread(tensor, mesh, Replicate()) for tensor in (k, v)))
    assert_is(out, kernel(q, k, v), Shard(2))


def scaled(mesh, device, spec):
    """A scale a head is cut with the heads, and a single one is held by all."""
    for heads_kv, kv_placement in [(2, Shard(2)), (1, Replicate())]:
        q, k, v = (random(2, 20, heads, 128).to(torch.float8_e4m3fn) for heads in (4, heads_kv, heads_kv))
        scales = {"q_scale": torch.rand(4), "k_scale": torch.rand(heads_kv), "v_scale": torch.rand(())}
        placed = {name: spread(scale, mesh, Replicate()) for name, scale in scales.items()}
        operands = map(spread, (q, k, v), [mesh] * 3, [Shard(2), kv_placement, kv_placement])
        assert_is(fmhagen.attention(*operands, **placed), fmhagen.attention(q, k, v, **scales), Shard(2))


def compiled(mesh, device, spec):
    whole = [random(2, 4, 70, 128, device=device) for _ in "qkv"]
    out = torch.compile(sdpa, backend="aot_eager", fullgraph=True)(*(spread(t, mesh, Shard(1)) for t in whole))
    assert_is(out, sdpa(*whole), Shard(1))


def gathered(mesh, device, spec):
    """By sequence, by groups that the ranks would cut in two, as a sum, and under a score that numbers the heads."""
    q, (k, v) = random(2, 6, 70, 128), random(2, 2, 3, 70, 128)
    for placement in (Shard(2), Shard(1), Replicate()):
        out = sdpa(*(spread(tensor, mesh, placement) for tensor in (q, k, v)), is_causal=True, enable_gqa=True)
        assert_is(out, sdpa(q, k, v, is_causal=True, enable_gqa=True), Replicate())
    halves = [DTensor.from_local(tensor / 2, mesh, [Partial()]) for tensor in (q, k, v)]
    assert_is(sdpa(*halves, enable_gqa=True), sdpa(q, k, v, enable_gqa=True), Replicate())

    arguments, _ = problem("two-sided window", device)
    placed = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda tensor: spread(tensor, mesh, Shard(2 if tensor.dim() > 1 else 0)), arguments
    )
    assert_is(fmhagen.attention(**placed), fmhagen.attention(**arguments), Replicate())


def differentiated(mesh, device, spec):
    """By batch and by head. The sinks, and one KV head that every rank holds, get the sum of the ranks' gradients."""

    def gradients(*tensors):
        q, k, v, sinks = leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            out, lse = fmhagen.attention(q, k, v, sinks=sinks, return_lse=True)
            return torch.autograd.grad(out.float().square().sum() + lse.square().sum(), leaves)

    for heads_kv, placements, expected in [
        (2, [Shard(0)] * 3 + [Replicate()], [Shard(0)] * 3 + [Partial()]),
        (2, [Shard(2)] * 3 + [Shard(0)], [Shard(2)] * 3 + [Shard(0)]),
        (1, [Shard(2)] + [Replicate()] * 3, [Shard(2), Partial(), Partial(), Shard(0)]),
        (2, [Shard(1)] * 3 + [Replicate()], [Replicate()] * 4),
    ]:
        whole = [random(2, 4, 20, 128).transpose(1, 2), *random(2, 2, 30, heads_kv, 128), torch.randn(4)]
        found = gradients(*map(spread, whole, [mesh] * 4, placements))
        assert [gradient.placements[0] for gradient in found] == expected
        for ours, exact in zip(found, gradients(*whole), strict=True):
            assert (ours.full_tensor() - exact).norm() < 8e-3 * exact.norm()


def masked(mesh, device, spec):
    """A bias is cut where it does not broadcast, and its gradient is a sum where it does."""

    def gradient(q, k, v, bias):
        with torch.enable_grad():
            out = fmhagen.attention(q, k, v, attn_mask=bias.requires_grad_())
            return torch.autograd.grad(out.float().square().sum(), bias)[0]

    whole = list(random(3, 2, 20, 4, 128))
    for dim, shape, expected in [(0, (2, 1, 20, 20), Shard(0)), (2, (4, 1, 20), Shard(0)), (0, (4, 20, 20), Partial())]:
        placed, bias = [spread(tensor, mesh, Shard(dim)) for tensor in whole], torch.randn(shape)
        found, exact = gradient(*placed, spread(bias, mesh, Replicate())), gradient(*whole, bias)
        assert found.placements == (expected,) and (found.full_tensor() - exact).norm() < 1e-5 * exact.norm()
    placed = [spread(tensor, mesh, Shard(2)) for tensor in whole]
    for where, expected in [("k_pos < 9", Shard(2)), ("k_pos < head", Replicate())]:
        assert_is(fmhagen.attention(*placed, where=where), fmhagen.attention(*whole, where=where), expected)


def after_a_collective(mesh, device, spec):
    q, k, v = (random(1, 2, 70, 128, device=device) for _ in "qkv")
    expected = sdpa(q * 2, k, v)
    assert torch.equal(sdpa(collectives.all_reduce(q, "sum", mesh), k, v), expected)


def on_a_rank(rank, folder, device, spec):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    on_cpu = device.type == "cpu"
    if not on_cpu:
        torch.cuda.set_device(0)
    with torch.no_grad(), kernels_on_the_cpu() if on_cpu else contextlib.nullcontext():
        mesh = init_device_mesh(device.type, (2,))
        checks = [by_batch_or_head, with_further_tensors, with_one_kv_head_and_a_loaded_kernel, compiled]
        gathering = [gathered, differentiated, masked] * on_cpu  # gloo cannot gather on a GPU
        for check in [*checks, after_a_collective, *gathering, *[scaled] * on_cpu]:
            check(mesh, device, spec)
    dist.destroy_process_group()


def test_two_ranks_give_one_ranks_result(load, device, tmp_path):
    load("mask: causal")
    torch.multiprocessing.spawn(on_a_rank, (tmp_path, device, tmp_path / "traced.yaml"), nprocs=2)
