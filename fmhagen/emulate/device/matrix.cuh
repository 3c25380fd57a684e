// Operands in SMEM.
#pragma once
#include "state.cuh"

// An operand in SMEM, as its matrix descriptor and the ISA's canonical layouts describe it.
// K-major FP8 is read as 16-bit values, of two each. So only an MN-major operand has values of one byte.
struct Matrix {
  u32 start, leading, stride, row_bytes, value_bytes;
  bool mn_major;

  __device__ Matrix(u64 descriptor, bool mn_major, bool is_fp8)
      : start((descriptor & 0x3fff) * 16), leading((descriptor >> 16 & 0x3fff) * 16),
        stride((descriptor >> 32 & 0x3fff) * 16), row_bytes(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
        value_bytes(mn_major && is_fp8 ? 1 : 2), mn_major(mn_major) {}

  __device__ u32 swizzle_bits(u32 address) const { return address >> 7 & (row_bytes / 16 - 1); }

  __device__ u32 before_swizzle(u32 mn, u32 k) const {
    bool swizzled = row_bytes > 16;
    if (!mn_major) return start + mn % 8 * row_bytes + mn / 8 * stride + k % 8 * 2 + k / 8 * (swizzled ? 16 : leading);
    u32 atom = mn * value_bytes >> (__ffs(row_bytes) - 1), within = mn * value_bytes & (row_bytes - 1);
    return start + within + k % 8 * row_bytes + (swizzled ? atom * leading + k / 8 * stride : atom * stride + k / 8 * leading);
  }

  __device__ u32 address(u32 mn, u32 k) const {
    u32 plain = before_swizzle(mn, k);
    return plain ^ swizzle_bits(plain) << 4;
  }

  __device__ u32 last_byte(u32 extent) const { return before_swizzle(extent - 1, 32 / value_bytes - 1) + value_bytes - 1; }

  // ldmatrix cannot transpose bytes. Each lane collects those that it would get of a K-major operand.
  __device__ void load_bytes(u32 rank, u32 mn, u32& low_k, u32& high_k) const {
    auto four_from = [&](u32 k) {
      u32 word = 0, byte;
      for (u32 i = 0; i < 4; i++) {
        u32 at = rank << 24 | address(mn + lane_index() / 4, k + lane_index() % 4 * 4 + i);
        asm volatile("ld.shared::cluster.u8 %0, [%1];" : "=r"(byte) : "r"(at) : "memory");
        word |= byte << 8 * i;
      }
      return word;
    };
    low_k = four_from(0), high_k = four_from(16);
  }

  // The 8 x 8 block at (mn, k) in mma.sync's fragment layout, for each of two values of k.
  __device__ void load(u32 mn, u32& low_k, u32& high_k) const {
    u32 row = lane_index() % 8, k = lane_index() / 8 % 2 * 8, window = own_rank() << 24;
    if (mn_major)
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(low_k), "=r"(high_k) : "r"(window | address(mn, k + row)) : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                   : "=r"(low_k), "=r"(high_k) : "r"(window | address(mn + row, k)) : "memory");
  }

  // The same from the other CTA's SMEM, which ldmatrix cannot read.
  __device__ void load_from_peer(u32 mn, u32& low_k, u32& high_k) const {
    u32 row = lane_index() / 4, pair = lane_index() % 4 * 2, window = (own_rank() ^ 1) << 24;
    auto block = [&](u32 k) {
      u32 word, at = window | (mn_major ? address(mn + pair, k + row) : address(mn + row, k + pair));
      asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(word) : "r"(at) : "memory");
      return word;
    };
    low_k = block(0), high_k = block(8);
    if (!mn_major) return;
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(low_k));
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(high_k));
  }
};

__device__ inline Matrix matrix_a(const Command& mma) { return Matrix(mma.a, mma.shape >> 15 & 1, mma.is_fp8); }
__device__ inline Matrix matrix_b(const Command& mma) { return Matrix(mma.b, mma.shape >> 16 & 1, mma.is_fp8); }
