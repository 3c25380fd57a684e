"""Whether gradients are right, at sizes where only a corner can be compared with float64."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.interface import Interface
from fmhagen.verify import autograd
from fmhagen.verify.gradient_judge import RELATIVE_L2
from fmhagen.verify.inputs import Inputs


def forward_of(interface: Interface) -> Interface:
    """The forward pass that a module is, or that it differentiates."""
    if interface.direction == "forward":
        return interface
    declared = interface.arguments
    inputs = {name: declared[name] for name in interface.inputs if name.removeprefix("d_") not in ("out", "lse")}
    results = {name[2:]: declared[name]._replace(role="output") for name in ("d_out", "d_lse") if name in declared}
    return Interface.model_validate(
        interface.model_dump(exclude={"direction", "sizes"}) | {"arguments": inputs | results}
    )


@dataclass(frozen=True)
class ExpectedGradients:
    """dQ, dK and dV of one KV head in one sequence: the first of each where `end` is 0, and the last where it is -1."""

    end: int
    gradients: Tensors  # (seq, heads, dim)

    @classmethod
    def of(cls, inputs: Inputs, interface: Interface, d_out: Tensor, end: int) -> Self:
        sequence, heads = inputs.sequence(end), inputs.q.shape[2]
        group = heads // inputs.k.shape[2]
        d_out = _corner(d_out, end, sequence.q.shape[1], group)
        first = 0 if end == 0 else heads - group
        by_head = [_of_head(sequence.head(first + i), interface, d_out[None, :, i, None]) for i in range(group)]
        d_q, d_k, d_v = (torch.cat(each, dim=2)[0] for each in zip(*by_head, strict=True))
        return cls(end, {"q": d_q, "k": d_k.sum(1, keepdim=True), "v": d_v.sum(1, keepdim=True)})

    def misses(self, gradients: Tensors) -> Iterator[str]:
        for name, wanted in self.gradients.items():
            yield from differences(name, _corner(gradients[name], self.end, *wanted.shape[:2]), wanted)


def differences(name: str, found: Tensor, wanted: Tensor) -> Iterator[str]:
    """Each head is judged by itself, as their gradients may differ much in size."""
    error, size = (each.float().square().sum(-1).flatten(0, -2).sum(0).sqrt() for each in (found - wanted, wanted))
    if (wrong := ~(error <= (limit := RELATIVE_L2[found.dtype]) * size)).any():
        yield f"d_{name} has relative error {float((error / size)[wrong].max()):.2e}, over {limit:.0e}"


def _of_head(inputs: Inputs, interface: Interface, d_out: Tensor) -> list[Tensor]:
    gradients = autograd.gradients(inputs, autograd.Upstream(d_out), interface, interface.head_dim_qk**-0.5)
    return [gradients[name] for name in "qkv"]


def _corner(tensor: Tensor, end: int, rows: int, heads: int) -> Tensor:
    """Of a batch, or of sequences that lie end to end."""
    if tensor.dim() == 4:
        tensor = tensor[end, :rows]
    return tensor[:rows, :heads] if end == 0 else tensor[-rows:, -heads:]
