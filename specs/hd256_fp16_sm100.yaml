# yaml-language-server: $schema=schema.json
# The default at head_dim 256: a pair of CTAs, with two stages of S, each overwritten by its P.
arch: sm_100a
dtype: fp16
head_dim: 256
