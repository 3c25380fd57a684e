# yaml-language-server: $schema=schema.json
# Llama 3 (32 query heads on 8 KV heads at 8B): prompts of any lengths, packed into one batch.
arch: sm_90a
dtype: bf16
head_dim: 128
mask: causal
batch: varlen
