"""Cases that compare one call with another, and calls that must be refused."""

import math
from dataclasses import replace
from itertools import pairwise

import torch

from fmhagen.runtime.interface import member_of
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.quantised import scales_of_heads
from fmhagen.verify.trial import Trial, View


def split_counts(trial: ForwardTrial) -> None:
    """From one split to far more than there are KV tiles, so that most are empty."""
    inputs = trial.ragged([2, 1, 2, 2], [11 * trial.interface.tile_kv + 5, 1, 0, 300], heads=(8, 2))
    for count in (1, 2, 3, 5, 12, 13, 33, 200):
        trial.check(inputs, num_splits=count)
    trial.check(inputs, num_splits=7, ctas=2)


def batch_independence(trial: ForwardTrial) -> None:
    """With the split count given, a sequence has the same bits alone as in a batch."""
    inputs = trial.ragged([3, 1, 2, 70 if trial.interface.planned else 4], [2000, 77, 900, 500], heads=(8, 2))
    if (mask := inputs.others.get("attn_mask")) is not None:
        # The last sequence ends in hidden keys. Alone, it is followed by columns that are seen.
        mask[..., 256:768] = -math.inf if mask.is_floating_point() else False
    for count in (1, 4):
        together, start = trial.call(trial.lay_out(inputs), num_splits=count), 0
        for index, length in enumerate(inputs.row_counts):
            batch, rows = (0, slice(start, start + length)) if trial.interface.varlen else (index, slice(None))
            its_share = [together[0][batch, rows], *(tensor[batch, :, rows] for tensor in together[1:])]
            alone = [tensor[0] for tensor in trial.call(trial.lay_out(inputs.sequence(index)), num_splits=count)]
            same = all(map(torch.equal, its_share, alone))
            trial.require(same, f"{inputs}, {count} splits: sequence {index} has other bits alone")
            start += length
        trial.check_guards(f"{inputs}, {count} splits")


def split_keys(trial: ForwardTrial) -> None:
    """Partials over parts of the keys, one of them empty, merge into attention over all. A sink goes into the first."""
    inputs = trial.inputs(150, 500)
    for cuts in ([250], [1, 1, 130], [100, 200, 300, 499]):
        parts = [_of_keys(inputs, start, end) for start, end in pairwise([0, *cuts, 500])]
        label = f"{inputs}, cut at {cuts}"
        trial.judge(inputs, trial.normalized([trial.call(trial.lay_out(part)) for part in parts], label), label)


def _of_keys(inputs: Inputs, start: int, end: int) -> Inputs:
    changes: dict[str, View] = {
        "sinks": lambda sinks: torch.full_like(sinks, -math.inf) if start else sinks,
        "attn_mask": lambda mask: mask[..., start:end],
        "indices": lambda indices: indices - start,
    }
    others = {name: changes[name](t) if name in changes else t for name, t in inputs.others.items()}
    return replace(inputs, k=inputs.k[:, start:end], v=inputs.v[:, start:end], others=others)


def repeatability(trial: Trial) -> None:
    """Identical bits from a second call, a side stream and a CUDA graph, whose capture forbids waiting for the GPU."""
    inputs = trial.inputs(trial.size(1500, 150), trial.size(1500, 300), batch=2, heads=(trial.size(16, 2), 2))
    arguments = trial.lay_out(inputs)
    trial.check(inputs, arguments=arguments)
    first = trial.call(arguments)
    repeats = {"a second call": trial.call(arguments)}
    if trial.device.type == "cuda":
        torch.cuda.synchronize(trial.device)
        with torch.cuda.stream(torch.cuda.Stream(trial.device)):
            repeats["a side stream"] = trial.call(arguments)
        graph = trial.graph_of(arguments)
        repeats["a CUDA graph"] = graph()
        torch.cuda.synchronize(trial.device)
    for name, again in repeats.items():
        trial.require(trial.same(first, again), f"{inputs}: {name} gave different bits")


def side_by_side(trial: ForwardTrial) -> None:
    """Calls that overlap on several streams, some of them replays of graphs, each give the bits of a call alone."""
    inputs = trial.inputs(trial.size(700, 70), trial.size(1500, 150), batch=3, heads=(trial.size(16, 2), 2))
    arguments, ctas = trial.lay_out(inputs), 30  # so that several calls fit the GPU at once
    trial.check(inputs, arguments=arguments, ctas=ctas)
    if trial.device.type != "cuda":
        return
    alone, results, graphs = trial.call(arguments, ctas), [], []
    streams = [torch.cuda.Stream(trial.device) for _ in range(4)]
    torch.cuda.synchronize(trial.device)
    for stream in streams[:2]:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            results.append(trial.call(arguments, ctas))
    for _ in range(3):
        for graph, stream, other in zip(graphs, streams[:2], streams[2:], strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
            with torch.cuda.stream(other):
                results.append(trial.call(arguments, ctas))
    torch.cuda.synchronize(trial.device)
    same = all(all(map(torch.equal, alone, each)) for each in results)
    trial.require(same, f"{inputs}: calls side by side gave different bits")


def wrong_tensors(trial: Trial) -> None:
    heads = (4, 4)  # half as many scales must not be one
    arguments = trial.lay_out(trial.inputs(8, 8, 2, heads)) | scales_of_heads(trial.interface, heads, trial.device)
    faults: dict[str, View] = {
        "in another dtype": lambda tensor: tensor.double(),
        "on another device": lambda tensor: tensor.to("meta"),
        "of another rank": lambda tensor: tensor.unsqueeze(-2 if tensor.dim() > 1 else 0),
    }
    float_faults: dict[str, View] = {
        "with half its last dimension": lambda tensor: tensor[..., ::2],
        "that requires grad": lambda tensor: tensor.detach().requires_grad_(),
    }
    with torch.enable_grad():
        for name, tensor in arguments.items():
            known_as = member_of(name) if trial.declared.arguments[name].group else name
            for fault, spoil in (faults | float_faults if tensor.is_floating_point() else faults).items():
                trial.refuses(f"{name} {fault}", [known_as], arguments | {name: spoil(tensor)})
