# yaml-language-server: $schema=schema.json
# Llama 3: a server's whole step against a paged cache, with prefills, chunks and decodes in any mix.
arch: sm_90a
dtype: bf16
head_dim: 128
mask: causal
batch: varlen
cache: paged
schedule: {order: planned}
