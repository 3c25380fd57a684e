# yaml-language-server: $schema=schema.json
# Training the sliding layers of gpt-oss. The sinks get gradients too.
arch: sm_90a
dtype: bf16
head_dim: 64
mask: {left: 127, right: 0}
softmax: {sink: true}
backward: true
