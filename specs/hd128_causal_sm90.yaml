# yaml-language-server: $schema=schema.json
arch: sm_90a
dtype: bf16
head_dim: 128
mask: causal
