// tcgen05.mma of kind::f16 and tcgen05.commit. The issuing thread checks and queues them; four extra warps run them.
#pragma once
#include "tensor_memory.cuh"

// An operand in SMEM, as its matrix descriptor and the ISA's canonical layouts describe it.
struct Matrix {
  u32 start, leading, stride, row_bytes;
  bool mn_major;

  __device__ Matrix(u64 descriptor, bool mn_major)
      : start((descriptor & 0x3fff) * 16), leading((descriptor >> 16 & 0x3fff) * 16),
        stride((descriptor >> 32 & 0x3fff) * 16), row_bytes(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
        mn_major(mn_major) {}

  __device__ u32 swizzle_bits(u32 address) const { return address >> 7 & (row_bytes / 16 - 1); }

  __device__ u32 before_swizzle(u32 mn, u32 k) const {
    bool swizzled = row_bytes > 16;
    if (!mn_major) return start + mn % 8 * row_bytes + mn / 8 * stride + k % 8 * 2 + k / 8 * (swizzled ? 16 : leading);
    u32 atom = mn * 2 >> (__ffs(row_bytes) - 1), within = mn * 2 & (row_bytes - 1);
    return start + within + k % 8 * row_bytes + (swizzled ? atom * leading + k / 8 * stride : atom * stride + k / 8 * leading);
  }

  __device__ u32 address(u32 mn, u32 k) const {
    u32 plain = before_swizzle(mn, k);
    return plain ^ swizzle_bits(plain) << 4;
  }

  __device__ u32 last_byte(u32 extent) const { return before_swizzle(extent - 1, 15) + 1; }

  // The 8 x 8 block at (mn, k) in mma.sync's fragment layout, for each of two values of k.
  __device__ void load(u32 mn, u32& low_k, u32& high_k) const {
    u32 row = lane_index() % 8, k = lane_index() / 8 % 2 * 8;
    if (mn_major)
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(low_k), "=r"(high_k) : "r"(address(mn, k + row)) : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                   : "=r"(low_k), "=r"(high_k) : "r"(address(mn + row, k)) : "memory");
  }
};

__device__ inline Matrix matrix_a(const Command& mma) { return Matrix(mma.a, mma.shape >> 15 & 1); }
__device__ inline Matrix matrix_b(const Command& mma) { return Matrix(mma.b, mma.shape >> 16 & 1); }

// Only these follow one another in the ISA's pipeline. Any other two MMAs may run in either order.
__device__ inline bool are_pipelined(const Command& first, const Command& second) {
  return first.kind == second.kind && first.target == second.target && first.shape == second.shape;
}

__device__ inline void check_matrix(Cta* cta, u64 descriptor, Matrix matrix, u32 extent) {
  constexpr u64 FIELDS = 0xc000'3fff'3fff'3fff, VERSION = 1ull << 46;
  require(cta, (descriptor & ~FIELDS) == VERSION, MATRIX_DESCRIPTOR, descriptor >> 32, descriptor);
  require(cta, matrix.swizzle_bits(matrix.start) == 0, SWIZZLE_ALIGNMENT, matrix.start - cta->smem_begin);
  bool inside = matrix.start >= cta->smem_begin && matrix.last_byte(extent) < cta->smem_end;
  require(cta, inside, SMEM_OUT_OF_BOUNDS, matrix.start - cta->smem_begin, matrix.last_byte(extent) - cta->smem_begin);
}

__device__ inline void check_shape(Cta* cta, const Command& mma) {
  constexpr u32 BF16 = 1 << 7 | 1 << 10, TRANSPOSE_A = 1 << 15, TRANSPOSE_B = 1 << 16, N = 63 << 17;
  constexpr u32 FP32_RESULT = 1 << 4, M_128 = 8 << 24;
  u32 free_bits = N | TRANSPOSE_B | (mma.kind == Command::MMA_FROM_SMEM ? TRANSPOSE_A : 0);
  u32 rest = (mma.shape & ~free_bits) ^ (FP32_RESULT | M_128), n = mma_n(mma.shape);
  require(cta, (rest == 0 || rest == BF16) && n >= 8 && n <= 256, INSTRUCTION_DESCRIPTOR, mma.shape);
}

__device__ inline void check_against_earlier(Cta* cta, const Command& mma) {
  u32 base = first_allocated(cta);
  Columns written = written_by(mma);
  require(cta, !written.overlaps(read_by(mma)), MMA_RACES_MMA, written.begin - base, written.begin + written.count - base);
  if (cta->lenient) return;
  for (u32 i = cta->completed.get(), end = cta->issued.get(); i < end; i++) {
    const Command& earlier = cta->queue[i % QUEUE_SLOTS];
    bool conflicts = written.overlaps(read_by(earlier)) || read_by(mma).overlaps(written_by(earlier)) ||
                     (written.overlaps(written_by(earlier)) && !are_pipelined(earlier, mma));
    require(cta, !conflicts, MMA_RACES_MMA, written.begin - base, written.begin + written.count - base);
  }
}

__device__ inline void enqueue(Cta* cta, const Command& command) {
  require(cta, !cta->issuer || cta->issuer == threadIdx.x + 1, SECOND_ISSUER, threadIdx.x, cta->issuer - 1);
  cta->issuer = threadIdx.x + 1;
  u32 issued = cta->issued.get();
  while (issued - cta->completed.get() == QUEUE_SLOTS) leave_if_aborted(cta);
  cta->queue[issued % QUEUE_SLOTS] = command;
  cta->issued.set(issued + 1);
}

HOOK void emu_mma(Cta* cta, u32 d, u64 a, u32 a_in_tmem, u64 b, u32 shape, u32 disabled_lanes, u32 accumulate) {
  before_tensor_operation(cta);
  require(cta, __popc(__activemask()) == 1, SECOND_ISSUER, threadIdx.x, threadIdx.x ^ 1);
  require(cta, cta->lenient || !(debts(cta) & FENCE_PROXY), GATHER_BEFORE_FENCE);
  Command mma{a_in_tmem ? Command::MMA_FROM_TMEM : Command::MMA_FROM_SMEM, d, shape, accumulate, a, b};
  check_shape(cta, mma);
  require(cta, !disabled_lanes && !(d >> 16) && !(a_in_tmem && a >> 16), MMA_LANES);
  require_allocated(cta, written_by(mma));
  if (a_in_tmem) require_allocated(cta, read_by(mma));
  else check_matrix(cta, a, matrix_a(mma), TMEM_LANES);
  check_matrix(cta, b, matrix_b(mma), mma_n(shape));
  check_against_earlier(cta, mma);
  enqueue(cta, mma);
}

HOOK void emu_commit(Cta* cta, u32 address) {
  leave_if_aborted(cta);
  require(cta, __popc(__activemask()) == 1, SECOND_ISSUER, threadIdx.x, threadIdx.x ^ 1);
  enqueue(cta, {Command::COMMIT, initialized_mbarrier(cta, in_own_window(address)).address});
}

// Everything below runs on the extra warps, each of which owns 32 lanes of TMEM.

__device__ inline u32 core_thread() { return threadIdx.x - kernel_threads(); }
__device__ inline u32 issuing_warp(Cta* cta) { return (cta->issuer - 1) / 32; }

__device__ inline void check_columns_idle(Cta* cta, Columns columns, bool is_written) {
  for (u32 column = columns.begin + core_thread(); column < columns.begin + columns.count; column += TENSOR_CORE_THREADS)
    if (u32 rivals = cta->storing[column].get() | (is_written ? cta->loading[column].get() : 0))
      record_fault(cta, MMA_RACES_ACCESS, issuing_warp(cta), column - first_allocated(cta), __ffs(rivals) - 1);
}

__device__ inline void check_fenced(Cta* cta, Matrix matrix, u32 extent) {
  u32 last = matrix.last_byte(extent) / SMEM_PAGE_BYTES;
  for (u32 page = matrix.start / SMEM_PAGE_BYTES + core_thread(); page <= last; page += TENSOR_CORE_THREADS)
    if (cta->unfenced_writers[page].get())
      record_fault(cta, MISSING_PROXY_FENCE, issuing_warp(cta), page * SMEM_PAGE_BYTES - cta->smem_begin, 0);
}

__device__ inline void check_operands_ready(Cta* cta, const Command& mma) {
  if (mma.kind == Command::MMA_FROM_TMEM) check_columns_idle(cta, read_by(mma), false);
  else check_fenced(cta, matrix_a(mma), TMEM_LANES);
  check_fenced(cta, matrix_b(mma), mma_n(mma.shape));
}

__device__ inline void multiply_add(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], bool is_bf16) {
#define MMA_SYNC(type)                                                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if (is_bf16) MMA_SYNC("bf16");
  else MMA_SYNC("f16");
#undef MMA_SYNC
}

__device__ inline void load_a(Cta* cta, const Command& mma, u32 first_row, u32 (&a)[4]) {
  if (mma.kind == Command::MMA_FROM_TMEM) {
    for (u32 i = 0; i < 4; i++)
      a[i] = cta->tmem[mma.a + lane_index() % 4 + i / 2 * 4][first_row + lane_index() / 4 + i % 2 * 8];
  } else {
    matrix_a(mma).load(first_row, a[0], a[2]);
    matrix_a(mma).load(first_row + 8, a[1], a[3]);
  }
}

// Runs `count` pipelined MMAs over 32 of their columns, which stay in registers from the first MMA to the last.
__device__ inline void run_strip(Cta* cta, u32 first, u32 count, u32 first_column) {
  const Command& head = cta->queue[first % QUEUE_SLOTS];
  u32 first_row = core_thread() / 32 * 32, blocks = min(4u, (mma_n(head.shape) - first_column) / 8);
  float* corner = reinterpret_cast<float*>(
      &cta->tmem[head.target + first_column + lane_index() % 4 * 2][first_row + lane_index() / 4]);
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
    Command mma = cta->queue[i % QUEUE_SLOTS];
    u32 a[2][4], b[2];
    load_a(cta, mma, first_row, a[0]);
    load_a(cta, mma, first_row + 16, a[1]);
#pragma unroll
    for (u32 block = 0; block < 4; block++) {
      if (block >= blocks) break;
      matrix_b(mma).load(first_column + block * 8, b[0], b[1]);
      multiply_add(sums[block][0], a[0], b, mma.shape >> 7 & 1);
      multiply_add(sums[block][1], a[1], b, mma.shape >> 7 & 1);
    }
  }
  for_each_cell([](float& sum, float& cell) { cell = sum; });
}

__device__ inline void run_mmas(Cta* cta, u32 first, u32 count) {
  Columns written = written_by(cta->queue[first % QUEUE_SLOTS]);
  check_columns_idle(cta, written, true);
  for (u32 i = first; i < first + count; i++) check_operands_ready(cta, cta->queue[i % QUEUE_SLOTS]);
  __syncwarp();
  for (u32 column = 0; column < written.count; column += 32) run_strip(cta, first, count, column);
}

__device__ inline void run_commit(Cta* cta, u32 address) {
  if (count_arrival(cta, mbarrier_slot(cta, address), 1)) arrive(address, 1);
  else record_fault(cta, MBARRIER_OVERRUN, issuing_warp(cta), address - cta->smem_begin, 0);
}
