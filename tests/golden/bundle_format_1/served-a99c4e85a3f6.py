# The part of a generated module that the runtime reads.
HEAD_DIM_QK = 64
HEAD_DIM_V = 64
TILE_Q = 64
TILE_KV = 128
PAGE_ROWS = 16  # of one copy from the cache; a page is any multiple
RESCALE_THRESHOLD = 8.0  # in powers of two

# fmhagen's runtime reads this without importing the module.
INTERFACE = {
    "arch": "sm_90a",
    "dtype": "bf16",
    "head_dim_qk": HEAD_DIM_QK,
    "head_dim_v": HEAD_DIM_V,
    "tile_q": TILE_Q,
    "tile_kv": TILE_KV,
    "mask": {"left": None, "right": 0, "align": "bottom_right"},
    "page": PAGE_ROWS,
    "tensors": ("q", "k", "v", "sinks", "cu_seqlens_q", "seqlens_k", "page_table", "out", "lse", "order", "splits"),
}
