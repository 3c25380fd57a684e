# yaml-language-server: $schema=schema.json
# DeepSeek-V3 with its projections absorbed: 128 query heads on one paged cache of 512 latent and 64 rotary columns.
arch: sm_90a
dtype: bf16
head_dim: {qk: 576, v: 512}
mask: causal
cache: paged
decode: true
operands: {v: k}
