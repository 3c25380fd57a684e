"""Compile a generated module as its own user would, with static shapes: `standalone.py MODULE.py`."""

import sys

import cutlass
from cutlass import cute

from fmhagen.runtime import trace

BATCH, SEQ_Q, SEQ_K, HEADS_Q, HEADS_KV = 2, 300, 777, 4, 2


def contiguous(dtype, *shape):
    order = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)


def tensors(interface):
    dtype = {"bf16": cutlass.BFloat16, "fp16": cutlass.Float16}[interface["dtype"]]
    out_dtype = cutlass.Float32 if "row_sum" in interface["tensors"] else dtype
    operands = {
        "q": (dtype, BATCH, SEQ_Q, HEADS_Q, interface["head_dim_qk"]),
        "k": (dtype, BATCH, SEQ_K, HEADS_KV, interface["head_dim_qk"]),
        "v": (dtype, BATCH, SEQ_K, HEADS_KV, interface["head_dim_v"]),
        "out": (out_dtype, BATCH, SEQ_Q, HEADS_Q, interface["head_dim_v"]),
    }
    return [contiguous(*operands.get(name, (cutlass.Float32, BATCH, HEADS_Q, SEQ_Q))) for name in interface["tensors"]]


if __name__ == "__main__":
    sys.modules["torch"] = None  # saves the seconds that tvm_ffi would spend importing it
    module = trace.import_file(sys.argv[1])
    stream = cute.runtime.make_fake_stream()
    trace.export(module.FmhaKernel(), [*tensors(module.INTERFACE), 0.125, 132, stream])
