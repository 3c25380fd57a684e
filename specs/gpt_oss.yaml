# yaml-language-server: $schema=schema.json
# The sliding layers of gpt-oss (64 query heads on 8 KV heads): a window of 128 keys, and a sink for each head.
arch: sm_90a
dtype: bf16
head_dim: 64
mask: {left: 127, right: 0}
softmax: {sink: true}
