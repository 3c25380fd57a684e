# yaml-language-server: $schema=schema.json
# The sliding layers of Gemma 4: a window of 512 keys, as in the default configuration of Transformers.
arch: sm_90a
dtype: bf16
head_dim: 256
mask: {left: 511, right: 0}
