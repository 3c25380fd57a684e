"""A call's dropout is one small tensor that holds its seeds and its probability.

Torch draws it, so the generator, checkpointing, CUDA graphs, vmap and the compiler treat it as any random tensor.
"""

import numbers

import torch
from torch import Tensor

KEY = "dropout"
LEVELS = 2**15  # a probability is rounded to a multiple of its inverse

_WORD = 2**32 - 1
_QUERY_STEP, _KEY_STEP = 0x2C9277B5, 0x5F356495


def draw(p: float, device: torch.device) -> Tensor:
    level = level_of(p)
    return torch.randint(level << 32, (level + 1) << 32, (2,), device=device)


def level_of(p: float) -> int:
    if isinstance(p, bool) or not isinstance(p, float | numbers.Real):
        raise TypeError(f"dropout_p must be a number, not {type(p).__name__}")
    if not 0 <= p <= 1:
        raise ValueError(f"dropout_p is {p}, and must be from 0 to 1")
    return LEVELS if p == 1 else min(int(p * LEVELS + 0.5), LEVELS - 1)


def for_shard(state: Tensor, number: int) -> Tensor:
    """Ranks that draw alike each count their own heads and sequences from 0, and must not drop alike."""
    return state ^ (number * 0x9E3779B9 & _WORD)


def factors(state: Tensor, batch: Tensor, head: Tensor, token: Tensor, key: Tensor) -> Tensor:
    """What a kernel multiplies those weights by, in float64. The positions are int64, and broadcast together.

    codegen/device/common/dropout.py has the kernel's side.
    """
    level, (query_seed, key_seed) = state[0] >> 32, state & _WORD
    head_seed = _scrambled(_scrambled(query_seed + batch) + head)
    draws = _word(head_seed, token, _QUERY_STEP) * _word(key_seed, key, _KEY_STEP) & _WORD
    return (draws >= level * (2**32 // LEVELS)) * (LEVELS / (LEVELS - level).clamp(min=1).double())


def _scrambled(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ word >> 16) * 0x7FEB352D & _WORD
    word = (word ^ word >> 15) * 0x846CA68B & _WORD
    return word ^ word >> 16


def _word(seed: Tensor, position: Tensor, step: int) -> Tensor:
    word = _scrambled(seed + (position >> 4) * 0x61C88647) | 1
    for bit in range(4):
        word = word * torch.where(position >> bit & 1 != 0, pow(step, 1 << bit, 2**32), 1) & _WORD
    return word
