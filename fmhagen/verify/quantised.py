"""FP8 operands and their scales.

Torch has few operations on FP8, so a problem keeps its operands in 16 bits, which hold every FP8 value. They are
rounded to FP8 in one way on their way to the kernel and to the reference.
"""

import random
from collections.abc import Mapping

import torch
from torch import Tensor

from fmhagen.runtime.call.fp8 import SCALES
from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.interface import Interface

SCALE_DIMS = {name: (heads,) for name, heads in SCALES.items()}  # each may also be 1


def fp8_type(interface: Interface, operand: str) -> torch.dtype | None:
    name = interface.q_dtype if operand == "q" else interface.kv_dtype
    return DTYPES[name] if name else None


def narrowed(tensor: Tensor, fp8: torch.dtype | None) -> Tensor:
    """A finite value stays finite."""
    if fp8 is None:
        return tensor
    most = torch.finfo(fp8).max
    return tensor.clamp(-most, most).where(tensor.isfinite(), tensor).to(fp8)


def stored(tensor: Tensor, fp8: torch.dtype | None) -> Tensor:
    """The values that the kernel gets."""
    return narrowed(tensor, fp8).to(tensor.dtype)


def score_scales(scales: Mapping[str, Tensor], q: Tensor) -> Tensor:
    """q_scale times k_scale for each of q's heads, shaped to go with the scores."""
    product = q.new_ones(q.shape[2], dtype=torch.float64)
    for each in (scales[name] for name in ("q_scale", "k_scale") if name in scales):
        product.view(len(each), -1).mul_(each.view(-1, 1))
    return product.view(-1, 1, 1)


def scales_of_heads(interface: Interface, heads: tuple[int, int], device: torch.device) -> dict[str, Tensor]:
    """From 0.5 to 1 in steps of the golden ratio, so that neighbours are far apart."""
    counts = {name: heads[name != "q_scale"] for name in SCALE_DIMS if name in interface.arguments}
    steps = {name: torch.arange(count, device=device) + 2 + 4 * i for i, (name, count) in enumerate(counts.items())}
    return {name: 0.5 + (0.618 * each).frac() / 2 for name, each in steps.items()}


def random_scales(interface: Interface, heads: tuple[int, int], device: torch.device, seed: str) -> dict[str, Tensor]:
    """Each is one a head, or one for all, or left out."""
    seeded, scales = random.Random(seed), scales_of_heads(interface, heads, device)
    counts = {name: seeded.choice([len(each), len(each), 1, 0]) for name, each in scales.items()}
    return {name: scales[name][:count] for name, count in counts.items() if count}
