"""The cases. Each covers a kind of fault that users have reported against attention kernels."""

import math
import random
from collections.abc import Callable
from functools import partial

import torch

from fmhagen.runtime.module import Interface
from fmhagen.runtime.partial import Partial, merge
from fmhagen.verify.reference import visible
from fmhagen.verify.trial import Inputs, Trial

Case = Callable[[Trial], None]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function


def cases_for(interface: Interface) -> list[str]:
    # Cutting the keys into parts would move a mask's diagonal.
    splits = not interface.normalized and interface.mask.left is None and interface.mask.right is None
    return [name for name in CASES if splits or name != "split_keys"]


@case
def whole_tiles(trial: Trial) -> None:
    """One tile, then enough KV tiles to go round every pipeline more than once."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    trial.check(trial.inputs(tile_q, tile_kv, heads=(1, 1)))
    trial.check(trial.inputs(tile_q, 2 * tile_kv, heads=(1, 1)))
    trial.check(trial.inputs(2 * tile_q, 7 * tile_kv, batch=2))


@case
def ragged(trial: Trial) -> None:
    """Lengths that end inside a tile. The output has a margin in every dimension, which must stay untouched."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    lengths = [(1, 1), (1, 777), (777, 1), (127, 129), (129, 127), (300, 777), (777, 300), (777, 777)]
    for seq_q, seq_k in [*lengths, (tile_q + 1, tile_kv - 1), (tile_q - 1, 2 * tile_kv + 1)]:
        inputs = trial.inputs(seq_q, seq_k, batch=2)
        trial.check(inputs, out=_with_margins(trial, trial.out_shape(inputs), trial.out_dtype))


@case
def many_tiles(trial: Trial) -> None:
    """More tiles than CTAs, with odd and even KV steps, so that barriers change phase from one tile to the next."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    trial.check(trial.inputs(2 * tile_q + 9, 2 * tile_kv + 5, heads=(3, 3)), "2 CTAs", ctas=2)
    trial.check(trial.inputs(3 * tile_q + 9, tile_kv + 5, batch=2, heads=(2, 1)), "3 CTAs", ctas=3)
    trial.check(trial.inputs(70, 50, batch=5, heads=(3, 1)), "2 CTAs", ctas=2)
    seq = trial.size(2100, 4 * tile_q + 9)
    trial.check(trial.inputs(seq, seq, batch=4, heads=(10, 5)))
    if not trial.kernel.emulated:
        trial.check(trial.inputs(700, 9000, batch=3, heads=(7, 7)))  # more K and V than a scheduler keeps in L2


@case
def random_shapes(trial: Trial) -> None:
    """Seeded shapes and CTA counts, for the corners of a tile scheduler that nobody thought of."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    seeded = random.Random(0)
    for _ in range(24):
        heads_kv, group, batch = seeded.randint(1, 5), seeded.randint(1, 3), seeded.randint(1, 3)
        seq_q, seq_k = seeded.randint(1, 6 * tile_q), seeded.randint(1, 6 * tile_kv)
        ctas = seeded.choice([2, 3, 4, 7, 16, 1000])
        trial.check(trial.inputs(seq_q, seq_k, batch, (heads_kv * group, heads_kv)), f"at most {ctas} CTAs", ctas=ctas)


@case
def visible_keys(trial: Trial) -> None:
    """With equal scores and a one-hot V, a row's output lists the keys that it saw, and is 0 if it saw none."""
    dim, tile_q = trial.interface.head_dim_v, trial.interface.tile_q
    for seq_q, seq_k in [(1, 2), (2, 1), (dim, dim), (2 * tile_q + 3, dim - 1), (tile_q + 3, 3 * dim + 1)]:
        q, k, v = inputs = trial.inputs(seq_q, seq_k, heads=(1, 1))
        keys = torch.arange(seq_k, device=trial.device)
        q.zero_()
        for tensor in (k, v):
            tensor.zero_()[0, keys, 0, keys % dim] = 1
        seen = visible(trial.interface.mask, seq_q, seq_k, torch.arange(seq_q, device=trial.device))
        listed = seen.float() @ v[0, :, 0].float() != 0
        trial.require(torch.equal(trial.check(inputs)[0, :, 0] != 0, listed), f"{inputs}: rows saw the wrong keys")


@case
def negative_logits(trial: Trial) -> None:
    """Every score is far below any finite stand-in for -inf that a kernel might start from."""
    inputs = trial.inputs(130, 300)
    inputs.q.fill_(32)
    inputs.k.fill_(-32)
    trial.check(inputs)


@case
def growing_maximum(trial: Trial) -> None:
    """Scores that rise with each KV tile, by steps on both sides of a threshold for rescaling."""
    interface = trial.interface
    for step in (0.5, 3, 5.4, 100):
        q, k, _ = inputs = _exact(trial.inputs(interface.tile_q + 5, 9 * interface.tile_kv - 3, heads=(3, 1)))
        rows, keys = (torch.arange(tensor.shape[1], device=trial.device) for tensor in (q, k))
        # In the first head every row rises. In the second some fall, and in the third a few rise alone in their warp.
        q[0, :, :, -1] = 256 * torch.stack([torch.ones_like(rows), rows % 3 - 1, (rows % 37 == 5).long()], dim=1)
        k[0, :, 0, -1] = keys // interface.tile_kv * (step * math.sqrt(interface.head_dim_qk) / 256)
        trial.check(inputs, f"steps of {step}")


@case
def scale(trial: Trial) -> None:
    """A masked score of -inf times a scale of 0 is NaN, and times a negative one is +inf."""
    inputs = _exact(trial.inputs(150, 333))
    for value in (0.0, -0.2, 1e-30, 1e-42, 4.0, -4.0, 1000.0):
        trial.check(inputs, f"scale {value}", scale=value)


@case
def scale_extreme(trial: Trial) -> None:
    """At this size, the rounding error of the scaled maximum is enough to overflow an exponential."""
    inputs = _exact(trial.inputs(150, 333))
    for value in (1e30, -1e30):
        trial.check(inputs, f"scale {value}", scale=value)


@case
def garbage_past_the_end(trial: Trial) -> None:
    """The inputs are the used part of larger buffers, whose rest is NaN."""
    for seq_q, seq_k in [(5, 32), (130, 200)]:
        inputs = trial.inputs(seq_q, seq_k, batch=2)
        trial.check(Inputs(*(_with_margins(trial, tensor.shape, trial.dtype).copy_(tensor) for tensor in inputs)))


@case
def empty(trial: Trial) -> None:
    for inputs in (trial.inputs(0, 70), trial.inputs(70, 0), trial.inputs(0, 0), trial.inputs(70, 70, batch=0)):
        shape = trial.check(inputs).shape
        trial.require(shape == trial.out_shape(inputs), f"{inputs}: the output has shape {tuple(shape)}")


@case
def large_offsets(trial: Trial) -> None:
    """Views whose offsets pass 2^31 elements, along the batch, the rows and the heads in turn."""
    inputs = trial.inputs(150, 150, batch=2, heads=(3, 3))
    room = inputs.q.numel() + inputs.v.numel()
    source, sink = (
        torch.empty(2**31 + 2**26, dtype=dtype, device=trial.device) for dtype in (trial.dtype, trial.out_dtype)
    )

    def spread(memory: torch.Tensor, like: torch.Tensor, dim: int, offset: int) -> torch.Tensor:
        strides = list(like.stride())
        strides[dim] = (2**31 // (like.shape[dim] - 1) // 8 + 1) * 8
        return memory.as_strided(like.shape, strides, offset)

    for dim, name in enumerate(("batch", "row", "head")):
        far = Inputs(*(spread(source, tensor, dim, i * room).copy_(tensor) for i, tensor in enumerate(inputs)))
        _check_without_copy(trial, far, f"large {name} stride", spread(sink, inputs.v, dim, 0).fill_(math.nan))


@case
def large_extents(trial: Trial) -> None:
    """A batch that a grid's second dimension cannot hold, and very many keys."""
    trial.check(trial.inputs(2, 3, batch=2**16 + 1, heads=(1, 1)))
    trial.check(trial.inputs(40, 2**17 + 77, heads=(2, 1)))


@case
def views(trial: Trial) -> None:
    """Layouts that TMA can address, and which must reach the kernel with no copy."""
    q, k, v = inputs = trial.inputs(150, 150, batch=2, heads=(4, 2))
    flat = [tensor.flatten(2) for tensor in inputs]
    packed = torch.cat(flat, dim=2).split_with_sizes([tensor.shape[2] for tensor in flat], dim=2)
    sliced = Inputs(*(part.unflatten(2, tensor.shape[2:]) for part, tensor in zip(packed, inputs, strict=True)))
    _check_without_copy(trial, sliced, "packed QKV")

    heads_first = Inputs(*(tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs))
    out = trial.poisoned((2, 4, 150, v.shape[3]), trial.out_dtype, lambda tensor: tensor.transpose(1, 2))
    _check_without_copy(trial, heads_first, "heads first", out)

    padded = Inputs(*(torch.nn.functional.pad(tensor, (0, 8))[..., :-8] for tensor in inputs))
    _check_without_copy(trial, padded, "padded rows")
    _check_without_copy(trial, Inputs(q, k[:1].expand_as(k), v[:1].expand_as(v)), "stride 0 over the batch")
    _check_without_copy(trial, Inputs(q, k[:, :, :1].expand_as(k), v[:, :, :1].expand_as(v)), "stride 0 over heads")

    def odd(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(tensor.shape, (3, tensor.stride(1), 1, 1))

    single = trial.inputs(150, 150, heads=(1, 1))
    out = trial.poisoned(trial.out_shape(single), trial.out_dtype, odd)
    _check_without_copy(trial, Inputs(*map(odd, single)), "odd strides on dimensions of size 1", out)


@case
def unaddressable_views(trial: Trial) -> None:
    """Inputs go through a copy, and `out` is refused."""
    inputs = trial.inputs(70, 150)
    layouts: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "a strided last dimension": lambda tensor: tensor.repeat_interleave(2, dim=3)[..., ::2],
        "a misaligned pointer": lambda tensor: torch.nn.functional.pad(tensor, (1, 7))[..., 1:-7],
        "misaligned rows": lambda tensor: torch.nn.functional.pad(tensor, (0, 1))[..., :-1],
    }
    out = torch.zeros(trial.out_shape(inputs), dtype=trial.out_dtype, device=trial.device)
    for name, layout in layouts.items():
        trial.check(Inputs(*map(layout, inputs)), name)
        trial.refuses(f"out with {name}", ["out"], trial.as_passed(inputs), layout(out))
    trial.refuses("out with stride 0", ["out"], trial.as_passed(inputs), out[:, :1].expand_as(out))


@case
def grouped_heads(trial: Trial) -> None:
    for heads in [(9, 3), (32, 4), (64, 1)]:
        trial.check(trial.inputs(150, 200, batch=2, heads=heads))
    trial.refuses("heads 3/2", ["3", "2"], trial.as_passed(trial.inputs(8, 8, heads=(3, 2))))


@case
def split_keys(trial: Trial) -> None:
    """Partials over parts of the keys, one of them empty, merge into attention over all."""
    q, k, v = inputs = trial.inputs(150, 500)
    for cuts in ([250], [1, 1, 130], [100, 200, 300, 499]):
        splits = zip(k.tensor_split(cuts, dim=1), v.tensor_split(cuts, dim=1), strict=True)
        parts = [Partial(*trial.call(Inputs(q, keys, values))) for keys, values in splits]
        trial.judge(inputs, merge(parts), f"{inputs}, cut at {cuts}")


@case
def repeatability(trial: Trial) -> None:
    """Identical bits from a second call, from a side stream and from a CUDA graph."""
    inputs = trial.inputs(trial.size(1500, 150), trial.size(1500, 300), batch=2, heads=(trial.size(16, 2), 2))
    call = partial(trial.call, inputs)
    trial.check(inputs)
    first = call()
    repeats = {"a second call": call()}
    if trial.device.type == "cuda":
        torch.cuda.synchronize(trial.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream(trial.device)):
            repeats["a side stream"] = call()
            graph.capture_begin()
            try:
                repeats["a CUDA graph"] = call()  # the graph poisons the results too, then runs the kernel
            finally:
                graph.capture_end()
            graph.replay()
        torch.cuda.synchronize(trial.device)
    for name, again in repeats.items():
        trial.require(all(map(torch.equal, first, again)), f"{inputs}: {name} gave different bits")


@case
def wrong_tensors(trial: Trial) -> None:
    inputs = trial.as_passed(trial.inputs(8, 8))
    faults: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "in fp32": lambda tensor: tensor.float(),
        "on another device": lambda tensor: tensor.to("meta"),
        "of rank 3": lambda tensor: tensor[0],
        "with half the head dim": lambda tensor: tensor[..., ::2],
        "that requires grad": lambda tensor: tensor.detach().requires_grad_(),
    }
    with torch.enable_grad():
        for name, tensor in inputs._asdict().items():
            for fault, spoil in faults.items():
                trial.refuses(f"{name} {fault}", [name], inputs._replace(**{name: spoil(tensor)}))


def _exact(inputs: Inputs) -> Inputs:
    """Q and K in quarters. Their scores are exact in fp32, so a large scale has no rounding error to magnify."""
    return inputs._replace(q=(inputs.q * 4).round() / 4, k=(inputs.k * 4).round() / 4)


def _with_margins(trial: Trial, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    batch, seq, heads, dim = shape
    rows = max(trial.interface.tile_q, trial.interface.tile_kv)
    return trial.poisoned((batch, seq + rows, heads + 1, dim + 64), dtype, lambda t: t[:, :seq, :heads, :dim])


def _check_without_copy(trial: Trial, inputs: Inputs, note: str, out: torch.Tensor | None = None) -> None:
    trial.check(inputs, note, out=out)
    passed = {tensor.data_ptr() for tensor in trial.as_passed(inputs)}
    trial.require(passed <= set(trial.launches[-1]), f"{inputs}, {note}: an input was copied")
