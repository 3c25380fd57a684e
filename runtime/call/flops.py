"""What torch's FlopCounterMode counts for a call: as for its own attention, each product with no credit for a mask."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fmhagen.runtime.arithmetic import ceil_div
from fmhagen.runtime.call.declared import DECLARE, Declare, by_key
from fmhagen.runtime.interface import Sizes


def register() -> None:
    """Importing the counter imports Triton, so this waits until the program has. A counter copies the formulas."""
    if module := sys.modules.get("torch.utils.flop_counter"):
        counters = (getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack())
        for holder in (module, *(each for each in counters if isinstance(each, module.FlopCounterMode))):
            for op, declare in DECLARE.items():
                holder.flop_registry.setdefault(op.overloadpacket, functools.partial(_count, declare))


def _count(declare: Declare, tensors: Sequence[Tensor], keys: str, *, out_val: Sequence[Tensor], **options: Any) -> int:
    given = by_key(tensors, keys)
    *rows, head_dim = given["q"].shape
    seq_k = _keys_a_query(declare(given, options).sizes(given))
    if "d_out" in given:
        return 2 * math.prod(rows) * seq_k * (3 * head_dim + 2 * given["d_out"].shape[-1])
    return 2 * math.prod(rows) * seq_k * (head_dim + out_val[0].shape[-1])


def _keys_a_query(sizes: Sizes) -> int:
    """Packed sequences are taken to be of their mean length, and caches to be full."""
    if "chosen" in sizes:
        return sizes["chosen"]
    if "pages" in sizes:
        return sizes["max_pages"] * sizes["page_size"]
    return sizes["seq_k"] if "seq_k" in sizes else ceil_div(sizes["tokens_k"], sizes["batch"] or 1)
