"""Compile a generated module as its own user would, with static shapes: `standalone.py MODULE.py`."""

import sys

import cutlass
from cutlass import Float32, Int32, cute

from fmhagen.runtime.store import trace

BATCH, SEQ_Q, SEQ_K, HEADS_Q, HEADS_KV, SPLITS = 2, 300, 777, 4, 2, 3


def contiguous(dtype, *shape):
    order = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)


def tensors(interface):
    names = interface["tensors"]
    dtype = {"bf16": cutlass.BFloat16, "fp16": cutlass.Float16}[interface["dtype"]]
    qk, v = interface["head_dim_qk"], interface["head_dim_v"]
    batch, seq_q = (1, BATCH * SEQ_Q) if "cu_seqlens_q" in names else (BATCH, SEQ_Q)
    keys = (1, BATCH * SEQ_K) if "cu_seqlens_k" in names else (BATCH, SEQ_K)
    keys = (100, interface["page"]) if "page_table" in names else keys
    kinds = {
        "q": (dtype, batch, seq_q, HEADS_Q, qk),
        "k": (dtype, *keys, HEADS_KV, qk),
        "v": (dtype, *keys, HEADS_KV, v),
        "out": (Float32 if "row_sum" in names else dtype, batch, seq_q, HEADS_Q, v),
        "seqlens_k": (Int32, BATCH),
        "page_table": (Int32, BATCH, 50),
        "order": (Int32, BATCH + 1, 2),
        "splits": (Float32, SPLITS * batch, seq_q, HEADS_Q, v + 8),
        **dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], (Int32, BATCH + 1)),
        **dict.fromkeys(["lse", "row_max", "row_sum"], (Float32, batch, HEADS_Q, seq_q)),
    }
    return [contiguous(*kinds.get(name, (Float32, HEADS_Q))) for name in names]


if __name__ == "__main__":
    sys.modules["torch"] = None  # saves the seconds that tvm_ffi would spend importing it
    module = trace.import_file(sys.argv[1])
    stream = cute.runtime.make_fake_stream()
    trace.export(module.FmhaKernel(), [*tensors(module.INTERFACE), 0.125, 132, stream])
