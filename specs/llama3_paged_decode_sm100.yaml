# yaml-language-server: $schema=schema.json
# Llama 3 decoding from a paged cache, with the query heads of a group in one tile and the keys split across CTAs.
arch: sm_100a
dtype: bf16
head_dim: 128
mask: causal
cache: paged
decode: true
