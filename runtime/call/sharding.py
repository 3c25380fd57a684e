"""The rule for DTensors. Importing it registers it.

Along each dimension of the mesh a call is cut by batch or by head, as its first operand that is so sharded. Any other
placement is gathered first, as torch does for its own attention. The gradient of a tensor that the ranks of a cut all
hold whole, such as the sinks under a cut by batch, is the sum of theirs.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fmhagen.runtime.call import dropout, fp8, masks
from fmhagen.runtime.call.declared import DECLARE, Declared, by_key
from fmhagen.runtime.call.layout import Layout
from fmhagen.runtime.interface import Argument, Sizes

Cut = Collection[str]  # the named dimensions that one dimension of the mesh divides


def _on_shards(_: Any, op: Any, types: Any, arguments: Sequence[Any], options: dict[str, Any]) -> tuple[Tensor, ...]:
    tensors, keys = arguments
    plain = by_key(tensors, keys)
    given = _distributed({key: tensor for key, tensor in plain.items() if key != dropout.KEY})
    mesh, declared = given["q"].device_mesh, DECLARE[op](plain, options)
    if masks.KEY in given:
        declared = _with_mask_dims(declared, given[masks.KEY].shape)
    declared = _with_scale_dims(declared, given)
    sizes = declared.sizes(given)
    cuts = _cuts(given, declared, sizes)
    shards = {  # torch 2.11 cannot redistribute a tensor that requires grad while gradients are off
        key: cast(DTensor, tensor.detach())
        .redistribute(mesh, _placements(declared.inputs.get(key), cuts, Replicate()))
        .to_local()
        for key, tensor in given.items()
    }
    if dropout.KEY in plain:
        shards[dropout.KEY] = dropout.for_shard(plain[dropout.KEY], _shard_number(mesh, cuts))
    results = list(op([shards[key] for key in plain], keys, **options))
    for index, local in enumerate(results):
        argument = declared.outputs[index] if index < len(declared.outputs) else None
        whole = argument.shape(sizes) if argument else local.shape
        shape, strides = Layout.ordered_as(whole, local.stride()) if whole else ((), ())
        placements = _placements(argument, cuts, Partial() if argument else Replicate())
        results[index] = DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)
    return tuple(results)


def _distributed(given: Mapping[str, Any]) -> Mapping[str, DTensor]:
    first = next(key for key, tensor in given.items() if isinstance(tensor, DTensor))
    for key, tensor in given.items():
        if not isinstance(tensor, DTensor) or tensor.device_mesh != given[first].device_mesh:
            raise ValueError(f"{first} is a DTensor, so {key} must be one too, on the same mesh")
    return given


def _shard_number(mesh: DeviceMesh, cuts: Sequence[Cut]) -> int:
    """Ranks that hold the same part have the same."""
    number = 0
    for axis, cut in enumerate(cuts):
        number = number * mesh.size(axis) + (mesh.get_local_rank(axis) if cut else 0)
    return number


def _with_mask_dims(declared: Declared, shape: Sequence[int]) -> Declared:
    """A mask is cut with q along the dimensions that it does not broadcast."""
    usual = declared.inputs[masks.KEY]
    named = zip(reversed(("batch", "heads_q", "mask_rows", "mask_keys")), reversed(shape), strict=False)
    own = usual._replace(dims=tuple("shared" if size == 1 else dim for dim, size in named)[::-1])
    outputs = [own if each is usual else each for each in declared.outputs]
    return declared._replace(inputs={**declared.inputs, masks.KEY: own}, outputs=outputs)


def _with_scale_dims(declared: Declared, given: Mapping[str, DTensor]) -> Declared:
    """A scale a head is cut with the heads, and a single one is not."""
    by_head = [key for key in fp8.SCALES if key in given and key in declared.inputs and given[key].numel() > 1]
    own = {key: declared.inputs[key]._replace(dims=(fp8.SCALES[key],)) for key in by_head}
    return declared._replace(inputs={**declared.inputs, **own})


def _cuts(given: Mapping[str, DTensor], declared: Declared, sizes: Sizes) -> list[Cut]:
    cuts: list[Cut] = []
    head_parts = 1
    for axis, ranks in enumerate(given["q"].device_mesh.shape):
        sharded = {key: _sharded_dim(given[key], declared.inputs[key], axis) for key in ("q", "k")}
        dim = next((dim for dim in sharded.values() if dim in ("batch", "heads_q", "heads_kv")), None)
        if dim == "batch":
            cuts.append([dim] if dim in declared.inputs["q"].dims else [])
        elif dim and (heads := _head_cut(declared, sizes, head_parts * ranks)):
            cuts.append(heads)
            head_parts *= ranks
        else:
            cuts.append([])
    return cuts


def _sharded_dim(tensor: DTensor, argument: Argument, axis: int) -> int | str | None:
    placement, dims = tensor.placements[axis], argument.caller_dims
    return dims[placement.dim] if type(placement) is Shard and tensor.dim() == len(dims) else None


def _head_cut(declared: Declared, sizes: Sizes, parts: int) -> Cut:
    """Each rank must hold whole groups. It numbers its heads from 0, so a formula that reads `head` needs them all."""
    heads_q, heads_kv = sizes.get("heads_q"), sizes.get("heads_kv")
    if not heads_q or not heads_kv or any(re.search(r"\bhead\b", text or "") for text in declared.formulas):
        return []
    if heads_q == heads_kv or (heads_kv % parts == 0 and heads_q % heads_kv == 0):
        return ["heads_q", "heads_kv"]
    return ["heads_q"] if heads_kv == 1 else []


def _placements(argument: Argument | None, cuts: Sequence[Cut], uncut: Placement) -> list[Placement]:
    """`uncut` is for a tensor that has none of a cut's dimensions."""
    dims = argument.caller_dims if argument else ()
    return [
        next((Shard(axis) for axis, dim in enumerate(dims) if dim in cut), uncut if cut else Replicate())
        for cut in cuts
    ]


for _op in DECLARE:
    torch.library.register_torch_dispatch(_op, DTensor, _on_shards)
