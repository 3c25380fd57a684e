# yaml-language-server: $schema=schema.json
# As hd256_smemp, but it returns O in fp32 with each row's maximum and sum, for `fmhagen.merge`.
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
softmax: {normalize: false}
