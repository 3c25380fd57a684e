"""fmhagen's Hopper kernels beside FlashAttention-4, cuDNN and FFPA."""
