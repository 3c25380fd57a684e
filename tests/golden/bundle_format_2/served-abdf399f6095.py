# The part of a generated module that the runtime reads.
HEAD_DIM_QK = 64
HEAD_DIM_V = 64
TILE_Q = 64
TILE_KV = 128
WINDOW_RIGHT = 0  # keys that a row sees after its diagonal
PAGE_ROWS = 16  # of one copy from the cache; a page is any multiple
RESCALE_THRESHOLD = 8.0  # in powers of two

INTERFACE = {  # fmhagen's runtime reads this without importing the module
    "arch": "sm_90a",
    "dtype": "bf16",
    "head_dim_qk": HEAD_DIM_QK,
    "head_dim_v": HEAD_DIM_V,
    "tile_q": TILE_Q,
    "tile_kv": TILE_KV,
    "mask": {"left": None, "right": WINDOW_RIGHT, "align": "bottom_right"},
    "page": PAGE_ROWS,
    "arguments": {  # in FmhaKernel's order: role, type, shape and access
        "q": ("input", "bf16", (1, "tokens_q", "heads_q", 64), "tma"),
        "k": ("input", "bf16", ("pages", "page_size", "heads_kv", 64), "tma"),
        "v": ("input", "bf16", ("pages", "page_size", "heads_kv", 64), "tma"),
        "sinks": ("input", "fp32", ("heads_q",), "rows"),
        "cu_seqlens_q": ("input", "int32", ("batch + 1",), "rows"),
        "seqlens_k": ("input", "int32", ("batch",), "rows"),
        "page_table": ("input", "int32", ("batch", "max_pages"), "rows"),
        "out": ("output", "bf16", (1, "tokens_q", "heads_q", 64), "tma"),
        "lse": ("output", "fp32", (1, "heads_q", "tokens_q"), "rows"),
        "order": ("scratch", "int32", ("batch + 1", 2), "whole"),
        "splits": ("scratch", "fp32", ("splits", "tokens_q", "heads_q", 72), "tma"),
    },
}
