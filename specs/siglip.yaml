# yaml-language-server: $schema=schema.json
# SigLIP so400m at 224 pixels: 256 patches an image, in large batches. Four teams suit such short sequences.
arch: sm_90a
dtype: bf16
head_dim: 72
tiler: {q: 256}
schedule: {order: dynamic}
