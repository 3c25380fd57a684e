// Runs queued commands on the extra warps, each of which owns 32 lanes of TMEM. In a pair, each CTA makes its own rows.
#pragma once
#include "mma.cuh"

__device__ inline u32 core_thread() { return threadIdx.x - kernel_threads(); }
__device__ inline u32 issuing_warp(Cta* cta) { return (leader_of(cta)->issuer - 1) / 32; }
__device__ inline const Command& queued(Cta* cta, u32 index) { return leader_of(cta)->queue[index % QUEUE_SLOTS]; }

__device__ inline void check_columns_idle(Cta* cta, Columns columns, bool is_written) {
  for (u32 column = columns.begin + core_thread(); column < columns.begin + columns.count; column += TENSOR_CORE_THREADS)
    if (u32 rivals = cta->storing[column].get() | (is_written ? cta->loading[column].get() : 0))
      record_fault(cta, MMA_RACES_ACCESS, issuing_warp(cta), column - first_allocated(cta), __ffs(rivals) - 1);
}

__device__ inline void check_fenced(Cta* cta, Matrix matrix, u32 extent) {
  u32 last = matrix.last_byte(extent) / SMEM_PAGE_BYTES;
  for (u32 page = matrix.start / SMEM_PAGE_BYTES + core_thread(); page <= last; page += TENSOR_CORE_THREADS)
    if (cta->unfenced_writers[page].get() && !cta->lenient)
      record_fault(cta, MISSING_PROXY_FENCE, issuing_warp(cta), page * SMEM_PAGE_BYTES - cta->smem_begin, 0);
}

__device__ inline void check_operands_ready(Cta* cta, const Command& mma) {
  if (mma.kind == Command::MMA_FROM_TMEM) check_columns_idle(cta, read_by(mma), false);
  else check_fenced(cta, matrix_a(mma), mma_rows(mma.shape));
  check_fenced(cta, matrix_b(mma), mma_n(mma.shape) >> PAIRED);
}

__device__ inline void multiply_add_16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], bool is_bf16) {
#define MMA_SYNC(type)                                                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if (is_bf16) MMA_SYNC("bf16");
  else MMA_SYNC("f16");
#undef MMA_SYNC
}

// Two of the four FP8 values in each word, as fp16, which holds them exactly.
template <int WORDS> __device__ inline void widen(const u32 (&narrow)[WORDS], u32 half, bool is_e5m2, u32 (&wide)[WORDS]) {
  for (u32 i = 0; i < WORDS; i++) {
    unsigned short pair = narrow[i] >> 16 * half;
    if (is_e5m2) asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(wide[i]) : "h"(pair));
    else asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide[i]) : "h"(pair));
  }
}

// Hopper's own FP8 MMA would truncate the sums. The two in fp16 take K in another order, the same in A and B.
__device__ inline void multiply_add(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], const Command& mma) {
  if (!mma.is_fp8) return multiply_add_16(d, a, b, mma.shape & SECOND_TYPE);
  for (u32 half = 0; half < 2; half++) {
    u32 wide_a[4], wide_b[2];
    widen(a, half, mma.shape & SECOND_TYPE, wide_a);
    widen(b, half, mma.shape & SECOND_TYPE, wide_b);
    multiply_add_16(d, wide_a, wide_b, false);
  }
}

__device__ inline void load_a(Cta* cta, const Command& mma, u32 first_lane, u32 (&a)[4]) {
  u32 first_row = first_lane & (mma_rows(mma.shape) - 1);
  if (mma.kind == Command::MMA_FROM_TMEM) {
    for (u32 i = 0; i < 4; i++)
      a[i] = cta->tmem[mma.a + lane_index() % 4 + i / 2 * 4][first_lane + lane_index() / 4 + i % 2 * 8];
  } else {
    matrix_a(mma).load(first_row, a[0], a[2]);
    matrix_a(mma).load(first_row + 8, a[1], a[3]);
  }
}

// Each CTA of a pair holds half of B.
__device__ inline void load_b(const Command& mma, u32 n, u32 (&b)[2]) {
  u32 half = mma_n(mma.shape) / 2, rank = PAIRED && n >= half;
  if (matrix_b(mma).value_bytes == 1) matrix_b(mma).load_bytes(rank, n - rank * half, b[0], b[1]);
  else if (rank == own_rank()) matrix_b(mma).load(n - rank * half, b[0], b[1]);
  else matrix_b(mma).load_from_peer(n - rank * half, b[0], b[1]);
}

// Runs `count` pipelined MMAs over 32 of their columns, which stay in registers from the first MMA to the last.
__device__ inline void run_strip(Cta* cta, u32 first, u32 count, u32 first_column) {
  const Command& head = queued(cta, first);
  u32 first_lane = core_thread() / 32 * 32, columns = written_by(head).count, blocks = min(4u, (columns - first_column) / 8);
  u32 first_n = first_column + (first_lane >= mma_rows(head.shape) ? columns : 0);
  float* corner = reinterpret_cast<float*>(
      &cta->tmem[head.target + first_column + lane_index() % 4 * 2][first_lane + lane_index() / 4]);
  float sums[4][2][4] = {};
  auto for_each_cell = [&](auto visit) {
#pragma unroll
    for (u32 i = 0; i < 32; i++) {
      u32 block = i / 8, half = i / 4 % 2, part = i % 4;
      if (block < blocks) visit(sums[block][half][part], corner[(block * 8 + part % 2) * TMEM_LANES + half * 16 + part / 2 * 8]);
    }
  };
  if (head.accumulate) for_each_cell([](float& sum, float& cell) { sum = cell; });
  for (u32 i = first; i < first + count; i++) {
    Command mma = queued(cta, i);
    u32 a[2][4], b[4][2];
    load_a(cta, mma, first_lane, a[0]);
    load_a(cta, mma, first_lane + 16, a[1]);
#pragma unroll
    for (u32 block = 0; block < 4; block++) load_b(mma, first_n + min(block, blocks - 1) * 8, b[block]);
#pragma unroll
    for (u32 block = 0; block < 4; block++) {
      multiply_add(sums[block][0], a[0], b[block], mma);
      multiply_add(sums[block][1], a[1], b[block], mma);
    }
  }
  for_each_cell([](float& sum, float& cell) { cell = sum; });
}

__device__ inline void run_copy(Cta* cta, const Command& copy) {
  check_fenced(cta, matrix_b(copy), copy.shape);
  for (u32 column = 0, row = core_thread() % copy.shape; column < written_by(copy).count; column++) {
    u32& cell = cta->tmem[copy.target + column][core_thread()];
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(cell) : "r"(matrix_b(copy).address(row, 2 * column)) : "memory");
  }
}

// One copy, or MMAs into one accumulator.
__device__ inline void run_batch(Cta* cta, u32 first, u32 count) {
  Columns written = written_by(queued(cta, first));
  check_columns_idle(cta, written, true);
  if (queued(cta, first).kind == Command::COPY) return run_copy(cta, queued(cta, first));
  for (u32 i = first; i < first + count; i++) check_operands_ready(cta, queued(cta, i));
  __syncwarp();
  for (u32 column = 0; column < written.count; column += 32) run_strip(cta, first, count, column);
}

__device__ inline void run_commit(Cta* cta, const Command& commit) {
  for (u32 rank = 0, offset = commit.target - cta->smem_begin; rank <= PAIRED; rank++) {
    if (!(commit.shape >> rank & 1)) continue;
    Cta* owner = cta_of_rank(cta, rank);
    if (rank && !cta->lenient && has_exited(owner)) record_fault(cta, PEER_HAS_EXITED, issuing_warp(cta), offset, 0);
    if (count_arrival(cta, mbarrier_slot(owner, commit.target), 1)) arrive(in_window(rank, commit.target), 1);
    else record_fault(cta, MBARRIER_OVERRUN, issuing_warp(cta), offset, 0);
  }
}
