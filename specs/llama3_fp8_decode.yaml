# yaml-language-server: $schema=schema.json
# Llama 3's decode from a paged FP8 cache: a tile has 16 rows, and eight warps widen its keys in their registers.
arch: sm_90a
dtype: bf16
kv_dtype: e4m3
head_dim: 128
mask: causal
cache: paged
decode: true
