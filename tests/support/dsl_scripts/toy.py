# Has a generated module's interface and compiles in a moment. It computes no attention.
from cutlass import Float32, Int32, cute

HEAD_DIM = 64
INTERFACE = {
    "arch": "sm_90a",
    "dtype": "bf16",
    "head_dim_qk": HEAD_DIM,
    "head_dim_v": HEAD_DIM,
    "tile_q": 128,
    "tile_kv": 128,
    "mask": {"left": None, "right": 0, "align": "bottom_right"},
    "tensors": ("q", "k", "v", "out", "lse"),
}


@cute.kernel
def write_scale(lse: cute.Tensor, scale: Float32):
    lse[0] = scale


class FmhaKernel:
    @cute.jit
    def __call__(self, q, k, v, out, lse, scale: Float32, sm_count: Int32, stream):
        write_scale(lse, scale).launch(grid=(sm_count, 1, 1), block=(128, 1, 1), stream=stream)
