# yaml-language-server: $schema=schema.json
# DeepSeek-V4 with its selection. A query's indices name its window and the compressed keys that the indexer chose.
arch: sm_90a
dtype: bf16
head_dim: 512
mask: {indices: true}
operands: {v: k}
softmax: {sink: true}
schedule: {order: dynamic}
backward: true
