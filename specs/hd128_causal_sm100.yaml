# yaml-language-server: $schema=schema.json
# The default up to head_dim 128: two Q tiles take turns on the tensor core.
arch: sm_100a
dtype: bf16
head_dim: 128
mask: causal
