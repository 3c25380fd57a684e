# yaml-language-server: $schema=schema.json
# Two CTAs on each MMA of the forward, and a backward whose TMEM is laid out as FlashAttention-4's is.
arch: B200
dtype: bf16
head_dim: 128
schedule: {cta_group: 2, order: dynamic}
backward:
  tmem:
    s: {}
    p: {reuses: s}
    dv: {}
    dp: {}
    dq: {reuses: dp}
    dk: {}
