# yaml-language-server: $schema=schema.json
# Training Llama 3 on documents that are packed into one batch.
arch: sm_90a
dtype: bf16
head_dim: 128
mask: causal
batch: varlen
backward: true
