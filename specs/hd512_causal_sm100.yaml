# yaml-language-server: $schema=schema.json
# O alone would fill TMEM, so one launch covers V in two slices of 256 columns.
arch: sm_100a
dtype: bf16
head_dim: 512
mask: causal
