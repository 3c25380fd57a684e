# yaml-language-server: $schema=schema.json
# A TMEM layout pinned by column: P overwrites the middle of the S that it came from.
arch: sm_100a
dtype: bf16
head_dim: 128
tiler: {q: 128, kv: 128}
operands: {p: tmem}
tmem:
  s: {at: 0, stages: 1}
  p: {at: 32, reuses: s}
  o: {at: 128}
