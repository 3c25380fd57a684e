# yaml-language-server: $schema=schema.json
# DeepSeek-V3's latent attention in mixed serving steps: 64 rows hold all of O, and one load serves as K and V.
arch: sm_100a
dtype: bf16
head_dim: {qk: 576, v: 512}
mask: causal
batch: varlen
cache: paged
operands: {v: k}
schedule: {order: planned}
