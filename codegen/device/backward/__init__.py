"""What the backward kernels share: jobs drawn at run time, sums kept in global memory, and small reductions."""
