# yaml-language-server: $schema=schema.json
# K is wider than V, as in DeepSeek-V3's prefill, so both pass through the ring in parts.
arch: sm_100a
dtype: bf16
head_dim: {qk: 192, v: 128}
mask: causal
