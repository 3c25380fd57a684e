# yaml-language-server: $schema=schema.json
# DeepSeek-V4 without its sparse selection: one KV head that is both K and V, a window of 128 keys, and sinks.
arch: sm_90a
dtype: bf16
head_dim: 512
mask: {left: 127, right: 0}
operands: {v: k}
softmax: {sink: true}
