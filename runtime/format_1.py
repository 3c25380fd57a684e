"""Modules of the first release only named their tensors. These are their declarations, and must never change."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any


def declarations(interface: Mapping[str, Any]) -> dict[str, tuple[object, ...]]:
    names, dtype, qk, v = (interface[key] for key in ("tensors", "dtype", "head_dim_qk", "head_dim_v"))
    varlen = "cu_seqlens_q" in names
    batch, seq_q = (1, "tokens_q") if varlen else ("batch", "seq_q")
    keys: tuple[object, ...] = ("pages", "page_size") if "page_table" in names else ("batch", "seq_k")
    keys = (1, "tokens_k") if "cu_seqlens_k" in names else keys
    known: dict[str, tuple[object, ...]] = {
        "q": ("input", dtype, (batch, seq_q, "heads_q", qk), "tma"),
        "k": ("input", dtype, (*keys, "heads_kv", qk), "tma"),
        "v": ("input", dtype, (*keys, "heads_kv", v), "tma"),
        "sinks": ("input", "fp32", ("heads_q",), "rows"),
        **{n: ("input", "fp32", ("heads_q",), "rows", "parameters") for n in names if n.startswith("parameter_")},
        **dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], ("input", "int32", ("batch + 1",), "rows")),
        "seqlens_k": ("input", "int32", ("batch",), "rows"),
        "page_table": ("input", "int32", ("batch", "max_pages"), "rows"),
        "out": ("output", "fp32" if "row_sum" in names else dtype, (batch, seq_q, "heads_q", v), "tma"),
        **dict.fromkeys(["lse", "row_max", "row_sum"], ("output", "fp32", (batch, "heads_q", seq_q), "rows")),
        "order": ("scratch", "int32", ("batch + 1", 2), "whole"),
        "splits": ("scratch", "fp32", ("splits" if varlen else "splits * batch", seq_q, "heads_q", v + 8), "tma"),
    }
    return {name: known[name] for name in names}


def digest(text: str) -> str:
    """Such a module's identity is its whole text, less the header that names its spec."""
    return hashlib.sha256(re.sub(r"\A(#.*\n)*", "", text).encode()).hexdigest()
