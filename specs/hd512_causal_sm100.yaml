# yaml-language-server: $schema=schema.json
# The default above head_dim 256: a pair of CTAs with 64 rows each, whose O takes half of TMEM.
arch: sm_100a
dtype: bf16
head_dim: 512
mask: causal
