// tcgen05.mma of kind::f16 and kind::f8f6f4, tcgen05.cp and tcgen05.commit. The issuing thread checks and queues them.
#pragma once
#include "matrix.cuh"
#include "tensor_memory.cuh"

// The bits of an instruction descriptor that choose bf16 over fp16, or e5m2 over e4m3, for both A and B.
constexpr u32 SECOND_TYPE = 1 << 7 | 1 << 10;

// Only these follow one another in the ISA's pipeline. Any other two MMAs may run in either order.
__device__ inline bool are_pipelined(const Command& first, const Command& second) {
  return first.kind < Command::COPY && first.kind == second.kind && first.target == second.target &&
         first.shape == second.shape && first.is_fp8 == second.is_fp8;
}

__device__ inline void check_matrix(Cta* cta, u64 descriptor, Matrix matrix, u32 extent) {
  constexpr u64 FIELDS = 0xc000'3fff'3fff'3fff, VERSION = 1ull << 46;
  require(cta, (descriptor & ~FIELDS) == VERSION, MATRIX_DESCRIPTOR, descriptor >> 32, descriptor);
  // FFPA counts on the swizzle going by the address alone, with no base offset.
  require(cta, cta->lenient || matrix.swizzle_bits(matrix.start) == 0, SWIZZLE_ALIGNMENT, matrix.start - cta->smem_begin);
  bool inside = matrix.start >= cta->smem_begin && matrix.last_byte(extent) < cta->smem_end;
  require(cta, inside, SMEM_OUT_OF_BOUNDS, matrix.start - cta->smem_begin, matrix.last_byte(extent) - cta->smem_begin);
}

// The shapes that a peer's kernel has calibrated: 128 rows a CTA, and 64 in a pair or with .ws.
__device__ inline void check_shape(Cta* cta, const Command& mma, bool is_ws) {
  constexpr u32 FP32_RESULT = 1 << 4, TRANSPOSE_A = 1 << 15, TRANSPOSE_B = 1 << 16, N = 63 << 17, M = 31 << 24;
  u32 free_bits = M | N | TRANSPOSE_B | (mma.kind == Command::MMA_FROM_SMEM && !mma.is_fp8 ? TRANSPOSE_A : 0);
  u32 n_step = (mma.is_fp8 && mma.shape & TRANSPOSE_B ? 16 : 8) << PAIRED;
  u32 rest = (mma.shape & ~free_bits) ^ FP32_RESULT, n = mma_n(mma.shape), rows = mma_rows(mma.shape);
  bool fits = is_ws ? rows == 64 && n >= 64 && __popc(n) == 1 : rows == 128 || (PAIRED && rows == 64);
  bool known = (rest == 0 || rest == SECOND_TYPE) && fits && n && n <= 256 && n % n_step == 0;
  require(cta, known, INSTRUCTION_DESCRIPTOR, mma.shape);
}

// An MMA follows an earlier copy too.
__device__ inline void check_against_earlier(Cta* cta, const Command& command) {
  u32 base = first_allocated(cta);
  Columns written = written_by(command), read = read_by(command);
  bool conflicts = written.overlaps(read);
  for (u32 i = cta->completed.peek(), end = cta->issued.peek(); i < end && !cta->lenient; i++) {
    const Command& earlier = cta->queue[i % QUEUE_SLOTS];
    if (earlier.kind == Command::COPY && command.kind != Command::COPY) continue;
    conflicts |= written.overlaps(read_by(earlier)) || read.overlaps(written_by(earlier)) ||
                 (written.overlaps(written_by(earlier)) && !are_pipelined(earlier, command));
  }
  require(cta, !conflicts, MMA_RACES_MMA, written.begin - base, written.begin + written.count - base);
}

__device__ inline void require_one_lane(Cta* cta) {
  require(cta, __popc(__activemask()) == 1, SECOND_ISSUER, threadIdx.x, threadIdx.x ^ 1);
}

__device__ inline void enqueue(Cta* cta, const Command& command) {
  require(cta, !own_rank(), SECOND_CTA_ISSUES);
  require(cta, !cta->issuer || cta->issuer == threadIdx.x + 1, SECOND_ISSUER, threadIdx.x, cta->issuer - 1);
  cta->issuer = threadIdx.x + 1;
  u32 issued = cta->issued.peek();
  while (issued - cta->completed.peek() == QUEUE_SLOTS) leave_if_aborted(cta);
  cta->queue[issued % QUEUE_SLOTS] = command;
  cta->issued.set(issued + 1);
}

__device__ inline void check_and_enqueue(Cta* cta, const Command& command) {
  require(cta, cta->lenient || !(debts(cta) & FENCE_PROXY), GATHER_BEFORE_FENCE);
  require_allocated(cta, written_by(command));
  // Peers count on tcgen05.alloc to wait for the other CTA's, which the ISA only permits.
  require(cta, cta->lenient || cta->peer->allocated_columns.peek() == cta->allocated_columns.peek(), PEER_NOT_ALLOCATED);
  check_against_earlier(cta, command);
  enqueue(cta, command);
}

// `form` has a bit for A in TMEM, one above it for .ws, and then one for kind::f8f6f4.
HOOK void emu_mma(Cta* cta, u32 d, u64 a, u32 form, u64 b, u32 shape, u32 disabled_lanes, u32 accumulate) {
  require_one_lane(cta);
  before_tensor_operation(cta);
  bool a_in_tmem = form & 1;
  Command mma{a_in_tmem ? Command::MMA_FROM_TMEM : Command::MMA_FROM_SMEM, d, shape, accumulate != 0, (form & 4) != 0, a, b};
  check_shape(cta, mma, form & 2);
  require(cta, !disabled_lanes && !(d >> 16) && !(a_in_tmem && a >> 16), MMA_LANES);
  if (a_in_tmem) require_allocated(cta, read_by(mma));
  else check_matrix(cta, a, matrix_a(mma), mma_rows(shape));
  check_matrix(cta, b, matrix_b(mma), mma_n(shape) >> PAIRED);
  check_and_enqueue(cta, mma);
}

// From SMEM: 32 bytes of each of 128 rows, or 16 of each of 64 rows into both halves of the lanes.
HOOK void emu_copy(Cta* cta, u32 target, u64 source, u32 rows) {
  require_one_lane(cta);
  before_tensor_operation(cta);
  Command copy{Command::COPY, target, rows, false, false, 0, source};
  require(cta, !(target >> 16), MMA_LANES);
  check_matrix(cta, source, matrix_b(copy), rows);
  check_and_enqueue(cta, copy);
}

// With no `ranks`, it signals the CTA that the address names.
HOOK void emu_commit(Cta* cta, u32 address, u32 ranks) {
  require_one_lane(cta);
  leave_if_aborted(cta);
  ranks = ranks ? ranks : 1 << (address >> 24);
  require(cta, ranks < 2u << PAIRED, COMMIT_OUTSIDE_CLUSTER, ranks);
  for (u32 rank = 0; rank <= PAIRED; rank++)
    if (ranks >> rank & 1) initialized_mbarrier(cta, in_window(rank, address));
  enqueue(cta, {Command::COMMIT, in_own_window(address), ranks});
}
