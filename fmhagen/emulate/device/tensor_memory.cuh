// Allocation of TMEM, and the loads and stores of the 32x32b shape.
//
// An access may touch its cells at any moment from its issue to its wait. It is marked as in flight for all that
// time, and anything that conflicts with it meanwhile is a fault, whichever of the two the hardware would do first.
#pragma once
#include "barriers.cuh"

struct Columns {
  u32 begin, count;
  __device__ bool overlaps(Columns other) const {
    return count && other.count && begin < other.begin + other.count && other.begin < begin + count;
  }
};

__device__ inline u32 mma_n(u32 shape) { return (shape >> 17 & 63) * 8; }

// Those of one CTA. With 64, the second half of an accumulator's columns lies in lanes 64 and up.
__device__ inline u32 mma_rows(u32 shape) { return (shape >> 24 & 31) * 16 >> PAIRED; }

__device__ inline Columns written_by(const Command& command) {
  if (command.kind >= Command::COPY) return {command.target, command.kind == Command::COPY ? command.shape / 16 : 0u};
  return {command.target, mma_n(command.shape) * mma_rows(command.shape) / TMEM_LANES};
}

// A holds 32 bytes a row, four to a column.
__device__ inline Columns read_by(const Command& command) {
  return {u32(command.a), command.kind == Command::MMA_FROM_TMEM ? 8u : 0u};
}

// An allocation sits at the top of TMEM, to catch a kernel that takes its address to be 0.
__device__ inline u32 first_allocated(Cta* cta) { return TMEM_COLUMNS - cta->allocated_columns.peek(); }

__device__ inline void require_allocated(Cta* cta, Columns columns) {
  u32 first = first_allocated(cta);
  require(cta, first < TMEM_COLUMNS, TMEM_NOT_ALLOCATED);
  require(cta, !PAIRED || cta->lenient || !cta->peer->released.peek(), USE_AFTER_PEER_RELEASE);
  bool inside = columns.begin >= first && columns.begin + columns.count <= TMEM_COLUMNS;
  require(cta, inside, TMEM_OUT_OF_BOUNDS, columns.begin - first, columns.begin + columns.count - first);
}

__device__ inline void before_tensor_operation(Cta* cta) {
  leave_if_aborted(cta);
  require(cta, cta->lenient || !(debts(cta) & FENCE_AFTER), OPERATION_BEFORE_FENCE);
}

HOOK void emu_alloc(Cta* cta, u32 result_address, u32 columns) {
  __syncwarp();
  require(cta, columns >= 32 && columns <= TMEM_COLUMNS && __popc(columns) == 1, ALLOCATION_SIZE, columns);
  require(cta, !cta->relinquished.get(), ALLOCATION_AFTER_RELINQUISH);
  require(cta, !cta->allocated_columns.get(), SECOND_ALLOCATION);
  __syncwarp();
  cta->allocated_columns.set(columns);
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(result_address), "r"(TMEM_COLUMNS - columns) : "memory");
  __syncwarp();
}

HOOK void emu_relinquish(Cta* cta) { cta->relinquished.set(1); }

HOOK void emu_dealloc(Cta* cta, u32 address, u32 columns) {
  __syncwarp();
  before_tensor_operation(cta);
  require(cta, columns == cta->allocated_columns.get() && address == first_allocated(cta), BAD_RELEASE, columns);
  Cta* leader = leader_of(cta);
  u32 in_flight = 0;
  for (u32 column = lane_index(); column < TMEM_COLUMNS; column += 32)
    in_flight |= cta->loading[column].get() | cta->storing[column].get();
  for (u32 i = leader->completed.get() + lane_index(); i < leader->issued.get(); i += 32)
    in_flight |= leader->queue[i % QUEUE_SLOTS].kind != Command::COMMIT;
  require(cta, !in_flight, RELEASE_WHILE_IN_USE);
  __syncwarp();
  cta->released.set(1);
  cta->allocated_columns.set(0);
}

// Starts a load or a store, and returns this thread's cell in the first column. The caller moves the data.
HOOK u32* emu_access(Cta* cta, u32 address, u32 count, u32 is_store) {
  __syncwarp();
  before_tensor_operation(cta);
  u32 warp = warp_index(), first_lane = address >> 16;
  Columns columns{address & 0xffff, count};
  require(cta, address == __shfl_sync(ALL_LANES, address, 0), ADDRESS_NOT_UNIFORM);
  require(cta, first_lane == warp % 4 * 32, WRONG_LANE_QUARTER, first_lane, warp % 4 * 32);
  require_allocated(cta, columns);

  u32 base = first_allocated(cta), same_lanes = 0x11111111u << warp % 4;
  for (u32 column = columns.begin + lane_index(); column < columns.begin + count; column += 32) {
    u32 rivals = (cta->storing[column].get() | (is_store ? cta->loading[column].get() : 0)) & same_lanes;
    require(cta, !rivals, ACCESS_RACES_ACCESS, column - base, __ffs(rivals) - 1);
    // Peers rely on register dependencies in place of wait::ld, so for them a load is over at once.
    if (is_store || !cta->lenient) atomicOr_block(&(is_store ? cta->storing : cta->loading)[column].value, 1u << warp);
  }
  Cta* leader = leader_of(cta);
  for (u32 i = leader->completed.get() + lane_index(), end = leader->issued.get(); i < end; i += 32) {
    const Command& mma = leader->queue[i % QUEUE_SLOTS];
    bool conflicts = columns.overlaps(written_by(mma)) || (is_store && columns.overlaps(read_by(mma)));
    require(cta, !conflicts, ACCESS_RACES_MMA, columns.begin - base, columns.begin + count - base);
  }
  debts(cta) |= FENCE_BEFORE | (is_store ? WAIT_ST : WAIT_LD);
  __syncwarp();
  return &cta->tmem[columns.begin][first_lane + lane_index()];
}

HOOK void emu_finish_accesses(Cta* cta, u32 are_stores) {
  __syncwarp();
  CtaWord* marks = are_stores ? cta->storing : cta->loading;
  for (u32 column = lane_index(); column < TMEM_COLUMNS; column += 32)
    atomicAnd_block(&marks[column].value, ~(1u << warp_index()));
  debts(cta) &= ~(are_stores ? WAIT_ST : WAIT_LD);
  __threadfence_block();
  __syncwarp();
}
