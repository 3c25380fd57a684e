"""Torch's context parallel, tensor parallel and FSDP on our kernels, as two ranks that share a device."""

import contextlib
import copy
import datetime
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.experimental import _attention, context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.api.test_attention import random
from tests.api.test_distributed import spread
from tests.support.activation import activated, assert_close, exact_results, only_ours, results, sdpa, weights_like
from tests.support.doubles import kernels_on_the_cpu

pytest_plugins = ["tests.support.doubles"]


@contextlib.contextmanager
def over_ranks(mesh, tensors, balanced):
    """This rank's tokens of each tensor. What is expected travels as further tensors, as gloo cannot gather."""
    _attention._cp_options.enable_load_balance = balanced
    shards = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
    with context_parallel(mesh, buffers=shards, buffer_seq_dims=[2] * len(shards)):
        yield shards


def by_context(mesh, device):
    tensors = [random(2, heads, 300, 128, device=device) for heads in (4, 2, 2)]
    for causal, balanced in [(True, True), (True, False), (False, False)]:
        function = functools.partial(sdpa, is_causal=causal, enable_gqa=True)
        alone, exact = results(function, tensors), exact_results(function, tensors)
        with over_ranks(mesh, [*tensors, weights_like(alone[0]), *alone, *exact], balanced) as shards:
            leaves = [each.detach().requires_grad_() for each in shards[:3]]
            with only_ours(device):
                out = function(*leaves)
                found = [out.detach(), *torch.autograd.grad(out, leaves, shards[3])]
            assert_close(found, shards[4:8])
            assert_close(found, shards[8:])


def by_context_with_known_answers(mesh, device):
    """With logits of 0, a row is the mean of the values that it sees."""
    zeros = torch.zeros(1, 2, 64, 128, dtype=torch.bfloat16, device=device)
    place = zeros + torch.arange(64, device=device).view(64, 1)
    for causal, balanced, v, expected in [
        (True, True, place, place / 2),
        (True, False, place, place / 2),
        (False, False, zeros + (place >= 16), zeros + 0.75),
    ]:
        with over_ranks(mesh, [zeros, zeros, v, expected], balanced) as (*operands, expected):
            assert torch.equal(sdpa(*operands, is_causal=causal), expected)


def what_context_parallel_cannot_do(mesh, device):
    with over_ranks(mesh, random(3, 1, 2, 64, 128, device=device), True) as (q, k, v):
        with pytest.raises(ValueError, match=r"dropout_p is 0\.5, and must be 0 where query is sharded by sequence"):
            sdpa(q, k, v, dropout_p=0.5, is_causal=True)
        with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="query is sharded by sequence"):
            sdpa(q, k, v[..., :64], is_causal=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(256, 256, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).unflatten(2, (-1, 128)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.out(sdpa(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def step(layer, x):
    """The output, and the weights' gradients."""
    with only_ours(x.device):
        out = layer(x)
        out.backward(weights_like(out[0]).expand_as(out))
    return [out.detach(), *(weight.grad for weight in layer.parameters())]


def local_parts(wholes, sharded):
    pairs = zip(wholes, sharded, strict=True)
    return [spread(whole, each.device_mesh, each.placements[0]).to_local() for whole, each in pairs]


def by_head(mesh, device):
    layer, x = Layer().to(device, torch.bfloat16), random(2, 70, 256, device=device)
    whole, *expected = step(copy.deepcopy(layer), x)
    for is_local in (True, False):  # attention gets plain tensors, or DTensors
        plan = {name: ColwiseParallel(use_local_output=is_local) for name in "qkv"} | {"out": RowwiseParallel()}
        out, *found = step(parallelize_module(copy.deepcopy(layer), mesh, plan, src_data_rank=None), x)
        assert_close([out, *(each.to_local() for each in found)], [whole, *local_parts(expected, found)])


def by_batch(mesh, device):
    layer, x = Layer().to(device, torch.bfloat16), random(2, 70, 256, device=device)
    whole, *expected = step(copy.deepcopy(layer), x)
    out, *found = step(fully_shard(layer, mesh=mesh), spread(x, mesh, Shard(0)).to_local())
    sums = [2 * each.to_local() for each in found]  # FSDP takes the ranks' mean
    assert_close([out, *sums], [spread(whole, mesh, Shard(0)).to_local(), *local_parts(expected, found)])


def on_a_rank(rank, folder, device):
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(minutes=2), world_size=2, rank=rank)
    torch.manual_seed(0)
    on_cpu = device.type == "cpu"
    if not on_cpu:
        torch.cuda.set_device(0)
    _attention.set_rotate_method("alltoall")
    with kernels_on_the_cpu() if on_cpu else contextlib.nullcontext(), activated(device):
        mesh = init_device_mesh(device.type, (2,))
        for check in [by_context, by_context_with_known_answers, what_context_parallel_cannot_do, by_head, by_batch]:
            print(check.__name__)
            check(mesh, device)
    dist.destroy_process_group()


def test_two_ranks_give_one_ranks_output_and_gradients(device, tmp_path):
    torch.multiprocessing.spawn(on_a_rank, (tmp_path, device), nprocs=2)
