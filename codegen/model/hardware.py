"""Limits of the GPUs, from the CUDA programming guide and the PTX ISA."""

from .allocator import Memory

WARP = 32
WARPGROUP_WARPS = 4
REGISTERS = 65536  # an SM's, in 32-bit words
REGISTER_STEP = 8  # setmaxnreg takes multiples of this

SMEM = Memory("SMEM", "bytes", 227 * 1024)  # what one CTA may ask for, on both architectures
TMEM = Memory("TMEM", "columns", 512)

ELEMENT_BYTES = 2  # bf16 and fp16
MBARRIER_BYTES = 8
MMA_K = 16
MMA_MAX_N = 256
SWIZZLE_COLUMNS = 64  # elements in a row of the 128-byte swizzle
SWIZZLE_ALIGN = 1024  # bytes after which that swizzle repeats
