# yaml-language-server: $schema=schema.json
# Training the global layers of Gemma 4 on documents that are packed into one batch.
arch: sm_90a
dtype: bf16
head_dim: 512
mask: causal
batch: varlen
backward: true
