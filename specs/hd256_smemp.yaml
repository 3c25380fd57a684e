# yaml-language-server: $schema=schema.json
# Two stages of S and one O fill TMEM, and P passes through SMEM.
arch: sm_100a
dtype: bf16
head_dim: 256
mask: none
tiler: {q: 128, kv: 128}
operands: {p: smem}
tmem:
  s: {stages: 2}
  o: {}
smem:
  kv: {stages: 2}
softmax: {normalize: true, lse: true}
