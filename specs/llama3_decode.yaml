# yaml-language-server: $schema=schema.json
# Llama 3: one or a few new tokens against a paged cache.
arch: sm_90a
dtype: bf16
head_dim: 128
mask: causal
cache: paged
decode: true
