# yaml-language-server: $schema=schema.json
# The global layers of Gemma 4.
arch: sm_90a
dtype: bf16
head_dim: 512
mask: causal
