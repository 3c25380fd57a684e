"""Cases about where tensors lie in memory."""

import math

import torch
from torch.nn.functional import pad

from fmhagen.verify.fence import against_fence
from fmhagen.verify.inputs import Arguments, Inputs
from fmhagen.verify.trial import Trial, View


def garbage_past_the_end(trial: Trial) -> None:
    """The operands are views into NaN, and a cache or its last page has many unused rows of NaN."""
    for seq_q, seq_k in [(5, 32), (130, 200)]:
        inputs = trial.inputs(seq_q, seq_k, batch=2)
        trial.check(inputs, arguments=trial.lay_out(inputs, trial.among_nan, spare=96))


def views(trial: Trial) -> None:
    """Layouts that TMA can address, and which must reach the kernel with no copy."""
    inputs = trial.inputs(150, 150, batch=2, heads=(4, 2))
    check_without_copy(trial, inputs, "sliced from packed QKV", trial.lay_out(inputs, _sliced_from_wider_rows))
    check_without_copy(trial, inputs, "padded rows", trial.lay_out(inputs, _in_padded_rows))

    arguments = trial.lay_out(inputs, lambda tensor: tensor.transpose(1, 2).contiguous().transpose(1, 2))
    batch, seq, heads, dim = trial.out_shape(arguments)
    arguments["out"] = trial.poisoned((batch, heads, seq, dim), trial.out_dtype, lambda t: t.transpose(1, 2))
    check_without_copy(trial, inputs, "heads first", arguments)

    # The first dimension of a paged or a pooled cache is not the batch.
    shared = (2,) if trial.interface.cache in ("paged", "pooled") else (0, 2)
    for dim in () if trial.interface.appends else shared:
        inputs = trial.inputs(150, 150, batch=2, heads=(4, 2))
        for tensor in (inputs.k, inputs.v):
            tensor.copy_(tensor.narrow(dim, 0, 1).clone())
        arguments = trial.lay_out(inputs)
        arguments |= {name: arguments[name].narrow(dim, 0, 1).expand_as(arguments[name]) for name in trial.operands[1:]}
        check_without_copy(trial, inputs, f"stride 0 in dimension {dim} of K and V", arguments)

    inputs = trial.inputs(150, 150, heads=(1, 1))
    arguments = trial.lay_out(inputs, _with_odd_strides)
    arguments["out"] = trial.poisoned(trial.out_shape(arguments), trial.out_dtype, _with_odd_strides)
    check_without_copy(trial, inputs, "odd strides on dimensions of size 1", arguments)


def unaddressable_views(trial: Trial) -> None:
    """Inputs go through a copy. An FP8 cache and a forward's `out` are refused."""
    inputs = trial.inputs(70, 150, batch=2)
    plain = trial.lay_out(inputs)
    out = torch.zeros(trial.out_shape(plain), dtype=trial.out_dtype, device=trial.device)
    layouts: dict[str, View] = {
        "a strided last dimension": lambda tensor: tensor.repeat_interleave(2, dim=-1)[..., ::2],
        "a misaligned pointer": lambda tensor: pad(tensor, (1, 7))[..., 1:-7],
        "misaligned rows": lambda tensor: pad(tensor, (0, 1))[..., :-1],
    }
    uncopied = trial.operands[1:] if trial.interface.kv_dtype else ()
    for name, layout in layouts.items():
        trial.check(inputs, name, {key: tensor if key in uncopied else layout(tensor) for key, tensor in plain.items()})
        for key in uncopied:
            trial.refuses(f"{key} with {name}", [key], plain | {key: layout(plain[key])})
    if "out" in trial.declared.outputs:
        for name, layout in (layouts | {"stride 0": lambda tensor: tensor[:, :1].expand_as(tensor)}).items():
            trial.refuses(f"out with {name}", ["out"], plain | {"out": layout(out)})


def large_offsets(trial: Trial) -> None:
    """Views whose offsets pass 2^31 elements, along each of the first three dimensions in turn."""
    inputs = trial.inputs(150, 150, batch=2)
    plain = trial.lay_out(inputs)
    out = torch.full(trial.out_shape(plain), math.nan, dtype=trial.out_dtype, device=trial.device)
    operands = {name: t for name, t in plain.items() if trial.declared.arguments[name].access == "tma" and t.dim() == 4}
    for dim in range(3):
        far = far_apart(operands, dim)
        if "out" in trial.declared.outputs:
            far |= far_apart({"out": out}, dim)
        check_without_copy(trial, inputs, f"a large stride in dimension {dim}", plain | far)
        del far  # gigabytes


def fenced(trial: Trial) -> None:
    """Every input starts, and then ends, where mapped memory does. An access outside it is a fault."""
    for inputs in (trial.inputs(3, 5), trial.inputs(150, 333), trial.ragged([70, 9, 0, 70], [7, 150, 0, 77])):
        check_fenced(trial, inputs)


def check_fenced(trial: Trial, inputs: Inputs) -> None:
    plain = trial.lay_out(inputs, spare=0)
    for at_end in (False, True):
        arguments = {name: against_fence(plain[name], slot, at_end) for slot, name in enumerate(plain)}
        trial.check(inputs, f"at the {'end' if at_end else 'start'} of a mapping", arguments)


def far_apart(tensors: Arguments, dim: int) -> Arguments:
    """Copies in one buffer. Each has a lane of its own in every period, and `dim` steps by whole periods."""
    lane = max(tensor.numel() for tensor in tensors.values())
    period = lane * len(tensors)
    longest = max(tensor.shape[dim] for tensor in tensors.values())
    first = next(iter(tensors.values()))
    unit = max(first.itemsize, 2 * first.is_floating_point())  # in bytes. Kernels address FP8 in pairs
    # A round size lets torch's allocator reuse the block.
    memory = first.new_empty(unit * (2**31 + max(2**29, (longest + 1) * period)), dtype=torch.uint8)

    def place(tensor: torch.Tensor, index: int) -> torch.Tensor:
        strides, packing = list(tensor.stride()), unit // tensor.itemsize
        strides[dim] = packing * period * math.ceil(2**31 / max(1, tensor.shape[dim] - 1) / period)
        return memory.view(tensor.dtype).as_strided(tensor.shape, strides, packing * index * lane).copy_(tensor)

    return {name: place(tensor, index) for index, (name, tensor) in enumerate(tensors.items())}


def _sliced_from_wider_rows(tensor: torch.Tensor) -> torch.Tensor:
    width = tensor.shape[2] * tensor.shape[3]
    return pad(tensor.flatten(2), (width, width), value=math.nan)[..., width:-width].view(tensor.shape)


def _in_padded_rows(tensor: torch.Tensor) -> torch.Tensor:
    return pad(tensor, (0, 16 // tensor.itemsize))[..., : tensor.shape[3]]


def _with_odd_strides(tensor: torch.Tensor) -> torch.Tensor:
    strides = [3 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(tensor.shape, strides)


def check_without_copy(trial: Trial, inputs: Inputs, note: str, arguments: Arguments) -> None:
    trial.check(inputs, note, arguments)
    passed = {tensor.data_ptr() for tensor in arguments.values()}
    trial.require(passed <= set(trial.launches[-1]), f"{inputs}, {note}: an input was copied")
