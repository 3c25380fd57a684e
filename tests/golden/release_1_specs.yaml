# The first release's specs, each with the tensors that its FmhaKernel took.
deepseek_v3_mla_decode:
  spec: {arch: sm_90a, dtype: bf16, head_dim: {qk: 576, v: 512}, mask: causal, cache: paged, decode: true, operands: {v: k}}
  tensors: [mQ, mK, mSeqlensK, mPageTable, mO, mLSE, mSplits]
deepseek_v4:
  spec: {arch: sm_90a, dtype: bf16, head_dim: 512, mask: {left: 127, right: 0}, operands: {v: k}, softmax: {sink: true}}
  tensors: [mQ, mK, mSinks, mO, mLSE]
gemma4_global:
  spec: {arch: sm_90a, dtype: bf16, head_dim: 512, mask: causal}
  tensors: [mQ, mK, mV, mO, mLSE]
gemma4_local:
  spec: {arch: sm_90a, dtype: bf16, head_dim: 256, mask: {left: 511, right: 0}}
  tensors: [mQ, mK, mV, mO, mLSE]
gpt_oss:
  spec: {arch: sm_90a, dtype: bf16, head_dim: 64, mask: {left: 127, right: 0}, softmax: {sink: true}}
  tensors: [mQ, mK, mV, mSinks, mO, mLSE]
gpt_oss_sm100:
  spec: {arch: sm_100a, dtype: bf16, head_dim: 64, mask: {left: 127, right: 0}, softmax: {sink: true}}
  tensors: [mQ, mK, mV, mSinks, mO, mLSE]
hd128_causal_sm100:
  spec: {arch: sm_100a, dtype: bf16, head_dim: 128, mask: causal}
  tensors: [mQ, mK, mV, mO, mLSE]
hd128_causal_sm90:
  spec: {arch: sm_90a, dtype: bf16, head_dim: 128, mask: causal}
  tensors: [mQ, mK, mV, mO, mLSE]
hd128_tmemp:
  spec: {arch: sm_100a, dtype: bf16, head_dim: 128, tiler: {q: 128, kv: 128}, operands: {p: tmem}, tmem: {s: {at: 0, stages: 1}, p: {at: 32, reuses: s}, o: {at: 128}}}
  tensors: [mQ, mK, mV, mO, mLSE]
hd192_128_causal_sm100:
  spec: {arch: sm_100a, dtype: bf16, head_dim: {qk: 192, v: 128}, mask: causal}
  tensors: [mQ, mK, mV, mO, mLSE]
hd256_fp16_sm100:
  spec: {arch: sm_100a, dtype: fp16, head_dim: 256}
  tensors: [mQ, mK, mV, mO, mLSE]
hd256_smemp:
  spec: {arch: sm_100a, dtype: bf16, head_dim: 256, mask: none, tiler: {q: 128, kv: 128}, operands: {p: smem}, tmem: {s: {stages: 2}, o: {}}, smem: {kv: {stages: 2}}, softmax: {normalize: true, lse: true}}
  tensors: [mQ, mK, mV, mO, mLSE]
hd256_smemp_sm90:
  spec: {arch: sm_90a, dtype: bf16, head_dim: 256, operands: {p: smem}}
  tensors: [mQ, mK, mV, mO, mLSE]
hd256_smemp_unnormalized:
  spec: {arch: sm_100a, dtype: bf16, head_dim: 256, mask: none, tiler: {q: 128, kv: 128}, operands: {p: smem}, tmem: {s: {stages: 2}, o: {}}, smem: {kv: {stages: 2}}, softmax: {normalize: false}}
  tensors: [mQ, mK, mV, mO, mRowMax, mRowSum]
hd512_causal_sm100:
  spec: {arch: sm_100a, dtype: bf16, head_dim: 512, mask: causal}
  tensors: [mQ, mK, mV, mO, mLSE]
hd64_sm90:
  spec: {arch: sm_90a, dtype: fp16, head_dim: 64}
  tensors: [mQ, mK, mV, mO, mLSE]
hd64_tmemp:
  spec: {arch: sm_100a, dtype: bf16, head_dim: 64, tiler: {q: 128, kv: 128}, operands: {p: tmem}, tmem: {s: {at: 0, stages: 1}, p: {at: 32, reuses: s}, o: {at: 128}}}
  tensors: [mQ, mK, mV, mO, mLSE]
llama3_decode:
  spec: {arch: sm_90a, dtype: bf16, head_dim: 128, mask: causal, cache: paged, decode: true}
  tensors: [mQ, mK, mV, mSeqlensK, mPageTable, mO, mLSE, mSplits]
llama3_paged_decode_sm100:
  spec: {arch: sm_100a, dtype: bf16, head_dim: 128, mask: causal, cache: paged, decode: true}
  tensors: [mQ, mK, mV, mSeqlensK, mPageTable, mO, mLSE, mSplits]
llama3_prefill:
  spec: {arch: sm_90a, dtype: bf16, head_dim: 128, mask: causal, batch: varlen}
  tensors: [mQ, mK, mV, mCuSeqlensQ, mCuSeqlensK, mO, mLSE, mOrder]
