# yaml-language-server: $schema=schema.json
# DeepSeek-V3 with its projections absorbed: a server's whole step against one paged latent cache.
arch: sm_90a
dtype: bf16
head_dim: {qk: 576, v: 512}
mask: causal
batch: varlen
cache: paged
operands: {v: k}
schedule: {order: planned}
