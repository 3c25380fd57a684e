"""Compile a generated module as its own user would, with static shapes: `standalone.py MODULE.py`."""

import sys

import cutlass
from cutlass import cute

from fmhagen.runtime.arithmetic import formula
from fmhagen.runtime.hardware import ELEMENTS
from fmhagen.runtime.store import trace

SIZES = {"batch": 2, "seq_q": 300, "seq_k": 777, "tokens_q": 600, "tokens_k": 1554, "heads_q": 4, "heads_kv": 2}
SIZES |= {"pages": 100, "max_pages": 50, "splits": 3, "num_splits": 3, "sm_count": 132, "chosen": 200}
SIZES |= {"q_scales": 4, "k_scales": 1, "v_scales": 2}


def contiguous(dtype, shape):
    order = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)


def tensors(interface):
    sizes = SIZES | {"page_size": interface.get("page")}

    def extent(dim):
        return formula(str(dim), frozenset(sizes))(sizes)

    for name, text in interface.get("sizes", {}).items():
        sizes[name] = extent(text)
    for _, dtype, dims, *_ in interface["arguments"].values():
        yield contiguous(getattr(cutlass, ELEMENTS[dtype].cutlass), tuple(map(extent, dims)))


def scalars(interface):
    takes_mode = interface.get("direction") == "backward" and not interface["deterministic"]
    return [0.125, SIZES["sm_count"], *[0] * takes_mode, *[SIZES["num_splits"]] * interface.get("planned", False)]


if __name__ == "__main__":
    sys.modules["torch"] = None  # saves the seconds that tvm_ffi would spend importing it
    module = trace.import_file(sys.argv[1])
    stream = cute.runtime.make_fake_stream()
    trace.export(module.FmhaKernel(), [*tensors(module.INTERFACE), *scalars(module.INTERFACE), stream])
