"""FP8 tensors have scales: one number or one a head. A kernel takes one that is left out for 1."""

import torch
from torch import Tensor

from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.hardware import FP8

NAMES: dict[torch.dtype, str] = {DTYPES[name]: name for name in FP8}
SCALES = {"q_scale": "heads_q", "k_scale": "heads_kv", "v_scale": "heads_kv"}


def scale_count(scale: Tensor, heads: int) -> int | None:
    """How many numbers the kernel sees in it, or None if it has the wrong shape."""
    if scale.shape in ((), (1,)):
        return 1
    if scale.shape != (heads,):
        return None
    return heads if scale.stride(0) else 1
