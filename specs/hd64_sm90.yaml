# yaml-language-server: $schema=schema.json
# Three lines are a whole spec: the planner chooses the rest.
arch: sm_90a
dtype: fp16
head_dim: 64
