"""Every tensor that a kernel may take, declared once. A module's INTERFACE carries these to the runtime."""

from dataclasses import dataclass, replace
from typing import Literal

from .attention import Attention

Dims = tuple[str | int, ...]
Part = Literal["loaders", "division", "work", "logits", "pattern", "results"]


@dataclass(frozen=True)
class Argument:
    """Tensors that name the same dimension must agree on it. A leading 1 is the batch that callers leave out.

    `access` is `tma` for addresses and strides in multiples of 16 bytes, `rows` for a last stride of 1, and `whole`
    for a contiguous tensor. A caller passes `NAME` by that keyword, or with a `group` passes `WORD_KEY` as
    `group={KEY: tensor}`. `mask_batch`, `mask_heads` and `mask_rows` are each 1, or as in q. `positions` is all that
    a row of the page table holds. `q_scales` is 1 or `heads_q`, and `k_scales` and `v_scales` are 1 or `heads_kv`.
    A scale at a null address is 1.
    """

    name: str
    role: Literal["input", "output", "scratch"]
    dtype: str
    dims: Dims
    access: Literal["tma", "rows", "whole"]
    parts: tuple[Part, ...] = ()  # those of the module that are handed it
    group: str | None = None


# What a caller is told who passes one of these to a kernel that does not take it.
SPEC_KEYS = {
    "sinks": "`softmax: {sink: true}`",
    "q_scale": "`q_dtype`",
    "k_scale": "`kv_dtype`",
    "v_scale": "`kv_dtype`",
    "parameters": "that name in `softmax.parameters`",
    "constants": "that name in `softmax.constants`",
    "dropout": "`softmax: {dropout: true}`",
    "labels": "that name in `mask.labels`",
    "attn_mask": "`mask.tensor`",
    "indices": "`mask: {indices: true}`",
    "cu_seqlens_q": "`batch: varlen`",
    "cu_seqlens_k": "`batch: varlen` and `cache: dense`",
    "seqlens_k": "`cache: padded` or `cache: paged`",
    "page_table": "`cache: paged`",
    "cache_slots": "`cache: pooled`",
    "cache_starts": "`cache: pooled`",
    "k_new": "`append`",
    "v_new": "`append`, and a V apart from K",
    "rotary_cos": "`append.rotary`",
    "rotary_sin": "`append.rotary`",
}


def forward_arguments(a: Attention) -> tuple[Argument, ...]:
    """In the order of FmhaKernel's parameters, which a released spec keeps."""
    batch, seq_q = (1, "tokens_q") if a.varlen else ("batch", "seq_q")
    keys: Dims = (1, "tokens_k") if a.packed_keys else ("pages", "page_size") if a.page else ("batch", "seq_k")
    keys = ("slots", "seq_k") if a.pooled else keys
    rows, statistic = (seq_q, "heads_q"), (batch, "heads_q", seq_q)
    out_dtype, splits = a.dtype if a.normalize else "fp32", "splits" if a.varlen else "splits * batch"
    divided: tuple[Part, ...] = ("loaders", "division")
    lengths: tuple[Part, ...] = ("division", "work")
    positions: Dims = ("batch", "positions") if a.page else keys
    mask_dims = ("mask_batch", "mask_heads", "mask_rows", positions[1])
    new, rotates = ("batch", "seq_new", "heads_kv"), bool(a.append and a.append.rotary)
    angles = ("rotary_positions", "rotary_pairs")
    kv_dtype = a.kv_dtype or a.dtype
    declared = [
        (True, Argument("q", "input", a.q_dtype or a.dtype, (batch, *rows, a.head_dim_qk), "tma", divided)),
        (True, Argument("k", "input", kv_dtype, (*keys, "heads_kv", a.head_dim_qk), "tma", divided)),
        (not a.v_is_k, Argument("v", "input", kv_dtype, (*keys, "heads_kv", a.head_dim_v), "tma", ("loaders",))),
        (bool(a.q_dtype), Argument("q_scale", "input", "fp32", ("q_scales",), "rows", ("logits",))),
        (bool(a.kv_dtype), Argument("k_scale", "input", "fp32", ("k_scales",), "rows", ("logits",))),
        (bool(a.kv_dtype), Argument("v_scale", "input", "fp32", ("v_scales",), "rows", ("results",))),
        (a.sink, Argument("sinks", "input", "fp32", ("heads_q",), "rows", ("results",))),
        *(
            (True, Argument(f"parameter_{name}", "input", "fp32", ("heads_q",), "rows", ("logits",), "parameters"))
            for name in a.parameters
        ),
        *(
            (
                True,
                Argument(f"constant_{name}", "input", "fp32", ("batch", "heads_q"), "rows", ("logits",), "constants"),
            )
            for name in a.constants
        ),
        (a.dropout, Argument("dropout", "input", "int64", (2,), "rows", (*lengths, "results"))),
        *(
            (True, Argument(f"label_{name}", "input", "int32", positions, "rows", ("pattern",), "labels"))
            for name in a.mask.labels
        ),
        (bool(a.mask.tensor), Argument("attn_mask", "input", str(a.mask.tensor), mask_dims, "rows", ("pattern",))),
        (a.mask.indices, Argument("indices", "input", "int32", (batch, seq_q, "chosen"), "rows", lengths)),
        (a.varlen, Argument("cu_seqlens_q", "input", "int32", ("batch + 1",), "rows", lengths)),
        (a.packed_keys, Argument("cu_seqlens_k", "input", "int32", ("batch + 1",), "rows", lengths)),
        (a.cache != "dense", Argument("seqlens_k", "input", "int32", ("batch",), "rows", lengths)),
        (a.cache == "paged", Argument("page_table", "input", "int32", ("batch", "max_pages"), "rows", divided)),
        (a.pooled, Argument("cache_slots", "input", "int32", ("batch",), "rows", lengths)),
        (a.pooled, Argument("cache_starts", "input", "int32", ("batch",), "rows", lengths)),
        (bool(a.append), Argument("k_new", "input", a.dtype, (*new, a.head_dim_qk), "tma")),
        (bool(a.append) and not a.v_is_k, Argument("v_new", "input", a.dtype, (*new, a.head_dim_v), "tma")),
        (rotates, Argument("rotary_cos", "input", a.dtype, angles, "tma")),
        (rotates, Argument("rotary_sin", "input", a.dtype, angles, "tma")),
        (True, Argument("out", "output", out_dtype, (batch, *rows, a.head_dim_v), "tma", ("results",))),
        (a.lse, Argument("lse", "output", "fp32", statistic, "rows", ("results",))),
        (not a.normalize, Argument("row_max", "output", "fp32", statistic, "rows", ("results",))),
        (not a.normalize, Argument("row_sum", "output", "fp32", statistic, "rows", ("results",))),
        (a.varlen and not a.planned, Argument("order", "scratch", "int32", ("batch + 1", 2), "whole", ("division",))),
        # A row holds O, its maximum and its sum, in whole 32-byte sectors.
        (a.decode, Argument("splits", "scratch", "fp32", (splits, *rows, a.head_dim_v + 8), "tma", ("division",))),
    ]
    return tuple(argument for wanted, argument in declared if wanted)


def backward_arguments(a: Attention) -> tuple[Argument, ...]:
    """All that the forward took and gave, the gradients of what it gave, and then those of what it took.

    Pointwise weights need nothing that the forward gave.
    """
    forward = [argument for argument in forward_arguments(a) if argument.role != "scratch"]
    results = [replace(argument, role="input") for argument in forward if argument.role == "output"]
    inputs = [argument for argument in forward if argument.role == "input"]
    every_score = ("batch", "heads_q", "seq_q", "seq_k")  # the caller sums it over what the bias is shared by
    return (
        *inputs,
        *results * (not a.pointwise),
        *(Argument(f"d_{each.name}", "input", each.dtype, each.dims, each.access) for each in results),
        *(
            Argument(f"d_{each.name}", "output", each.dtype, each.dims, each.access)
            for each in inputs
            if not each.dtype.startswith("int") and each.name != "attn_mask" and each.group != "constants"
        ),
        *[Argument("d_attn_mask", "output", str(a.mask.tensor), every_score, "whole")] * a.bias_gradient,
    )
