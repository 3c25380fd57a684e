# yaml-language-server: $schema=schema.json
# gpt-oss's sliding layers: each query sees 128 keys, its own included, and each head has a sink.
arch: sm_100a
dtype: bf16
head_dim: 64
mask: {left: 127, right: 0}
softmax: {sink: true}
