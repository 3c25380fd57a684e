# yaml-language-server: $schema=schema.json
# The sliding layers of Gemma 4 with images, whose tokens see each other. `block` numbers the images, and is -1 for text.
arch: sm_90a
dtype: bf16
head_dim: 256
mask:
  left: 511
  where: k_pos <= q_pos or block[q_pos] == block[k_pos] and block[q_pos] >= 0
  labels: [block]
schedule: {order: dynamic}
backward: true
