# yaml-language-server: $schema=schema.json
# Llama 3's serving step with Q, K and V in FP8: Q K' runs on the FP8 tensor cores, and V is widened in SMEM.
arch: sm_100a
dtype: bf16
q_dtype: e4m3
kv_dtype: e4m3
head_dim: 128
mask: causal
batch: varlen
cache: paged
schedule: {order: planned}
