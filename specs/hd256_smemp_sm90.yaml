# yaml-language-server: $schema=schema.json
# P goes to the second GEMM through SMEM. The default, from registers, is faster.
arch: sm_90a
dtype: bf16
head_dim: 256
operands: {p: smem}
