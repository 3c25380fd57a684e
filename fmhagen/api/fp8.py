"""What `attention` asks of FP8 tensors, in the words of a call, and the type of their output."""

import torch

from fmhagen.codegen.model.attention import FP8_COLUMNS
from fmhagen.runtime.call.fp8 import NAMES, SCALES
from fmhagen.runtime.call.tensors import Tensors


def output_dtype(given: Tensors, fp16: bool = False) -> torch.dtype:
    if given["q"].dtype not in NAMES:
        return given["q"].dtype
    return torch.float16 if fp16 or asks_for_fp16(given) else torch.bfloat16


def asks_for_fp16(given: Tensors) -> bool:
    q, out = (getattr(given.get(key), "dtype", None) for key in ("q", "out"))
    return q in NAMES and out == torch.float16


def check_fp8(given: Tensors) -> None:
    for key in SCALES:
        if key in given and (dtype := given[key[0]].dtype).itemsize > 1:
            raise ValueError(f"{key} is given, and {key[0]} is {dtype}: only an FP8 tensor has a scale")
    q, k, v = (given[name].dtype for name in "qkv")
    if min(q.itemsize, k.itemsize, v.itemsize) > 1:
        return
    if q.itemsize == 1 and q != torch.float8_e4m3fn:
        raise ValueError(f"q is {q}, and in 8 bits must be {torch.float8_e4m3fn}")
    if q.itemsize == 1 and k != q:
        raise ValueError(f"k is {k}, and must be {q}, as q is")
    if k.itemsize == 1 and k not in NAMES:
        raise ValueError(f"k is {k}, and in 8 bits must be {' or '.join(map(str, NAMES))}")
    if v != k:
        raise ValueError(f"v is {v}, and must be {k}, as k is")
    for name in "kv":
        check_columns(name, given[name])
    if "k_new" in given:
        raise ValueError("k_new cannot be appended to an FP8 cache: write it into the cache before the call")


def check_columns(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype in NAMES and (columns := tensor.shape[-1]) % FP8_COLUMNS:
        raise ValueError(f"{name} has a head dim of {columns}, which in FP8 must be a multiple of {FP8_COLUMNS}")
