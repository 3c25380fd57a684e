// Waits, signals and fences: where warps are held back, and where their debts fall due.
#pragma once
#include "state.cuh"

constexpr u32 POLL_NS = 200;

// A warp that the schedule holds back stops here until nothing else in the CTA can move.
__device__ inline void pause_if_held(Cta* cta) {
  u32 warp = warp_index();
  if (!(cta->held_warps >> warp & 1)) return;
  u32 ticket = cta->tickets[warp].get();
  while (cta->tickets[warp].get() == ticket) {
    cta->stands[warp].set(HELD | (ticket & STAND_DETAIL));
    leave_if_aborted(cta);
    __nanosleep(POLL_NS);
  }
  cta->stands[warp].set(RUNNING);
}

template <typename Ready> __device__ inline void block_until(Cta* cta, u32 stand, Ready ready) {
  leave_if_aborted(cta);
  if (ready()) return;
  do {
    // Written on every round, because other lanes of the warp may have stood elsewhere in between.
    cta->stands[warp_index()].set(stand);
    leave_if_aborted(cta);
    __nanosleep(POLL_NS);
  } while (!ready());
  cta->stands[warp_index()].set(RUNNING);
}

__device__ inline void after_wait(Cta* cta) {
  debts(cta) |= FENCE_AFTER;
  pause_if_held(cta);
}

__device__ inline void before_signal(Cta* cta) {
  leave_if_aborted(cta);
  u32 owed = cta->lenient ? 0 : debts(cta);
  require(cta, !(owed & WAIT_LD), SIGNAL_BEFORE_WAIT_LD);
  require(cta, !(owed & WAIT_ST), SIGNAL_BEFORE_WAIT_ST);
  require(cta, !(owed & FENCE_BEFORE), SIGNAL_BEFORE_FENCE);
}

__device__ inline Mbarrier& mbarrier_slot(Cta* cta, u32 address) {
  return cta->mbarriers[address / 8 % MBARRIER_SLOTS];
}

__device__ inline Mbarrier& initialized_mbarrier(Cta* cta, u32 address) {
  Mbarrier& barrier = mbarrier_slot(cta, address);
  require(cta, barrier.count && barrier.address == address, MBARRIER_UNINITIALIZED, address - cta->smem_begin);
  return barrier;
}

// Phases that have all their arrivals. The last of them may still be waiting for bytes.
__device__ inline u32 phases_arrived(Mbarrier& barrier) { return barrier.arrivals.get() / barrier.count; }

// The ISA lets a phase begin only once some wait has seen the one before it end. False if this arrival is too early.
__device__ inline bool count_arrival(Cta* cta, Mbarrier& barrier, u32 count) {
  u32 phase = atomicAdd_block(&barrier.arrivals.value, count) / barrier.count;
  return cta->lenient || barrier.phases_seen.get() >= phase;
}

__device__ inline void arrive(u32 address, u32 count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(count) : "memory");
}

__device__ inline bool has_completed(u32 address, u32 parity) {
  u32 done;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(done) : "r"(address), "r"(parity) : "memory");
  return done;
}

// Every hook ends with the lanes that entered it together again, as the instruction that it replaces would leave them.
struct Reconverge {
  u32 lanes = __activemask();
  __device__ ~Reconverge() { __syncwarp(lanes); }
};

#define HOOK extern "C" __device__ __noinline__

HOOK void emu_mbarrier_init(Cta* cta, u32 address, u32 count) {
  Reconverge at_return;
  address = in_own_window(address);
  Mbarrier& barrier = mbarrier_slot(cta, address);
  require(cta, !barrier.count || barrier.address == address, MBARRIERS_TOO_SCATTERED, address - cta->smem_begin);
  barrier = {address, count, {0}, {0}, {0}};
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
}

HOOK void emu_mbarrier_arrive(Cta* cta, u32 address, u32 count) {
  Reconverge at_return;
  address = in_own_window(address);
  before_signal(cta);
  Mbarrier& barrier = initialized_mbarrier(cta, address);
  require(cta, count_arrival(cta, barrier, count), MBARRIER_OVERRUN, address - cta->smem_begin);
  arrive(address, count);
  pause_if_held(cta);
}

// No pause here: until the copy is issued, the warps that wait for its bytes would look as if they could move.
HOOK void emu_mbarrier_arrive_expecting(Cta* cta, u32 address, u32 bytes) {
  Reconverge at_return;
  address = in_own_window(address);
  before_signal(cta);
  Mbarrier& barrier = initialized_mbarrier(cta, address);
  require(cta, count_arrival(cta, barrier, 1), MBARRIER_OVERRUN, address - cta->smem_begin);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
}

HOOK void emu_mbarrier_wait(Cta* cta, u32 address, u32 parity) {
  Reconverge at_return;
  address = in_own_window(address);
  Mbarrier& barrier = initialized_mbarrier(cta, address);
  u32 stand = AT_MBARRIER | (parity & 1) << 23 | (address - cta->smem_begin);
  block_until(cta, stand, [&] { return has_completed(address, parity); });
  u32 phases = phases_arrived(barrier);
  if ((phases ^ parity) & 1) atomicMax_block(&barrier.phases_seen.value, phases);
  if (barrier.follows_gathers.get()) debts(cta) |= FENCE_PROXY;
  after_wait(cta);
}

// Named barriers are kept in software, so that a warp stuck at one can be named, and let go.
HOOK void emu_named_barrier(Cta* cta, u32 id, u32 threads, u32 waits) {
  before_signal(cta);
  require(cta, id < NAMED_BARRIERS && threads && threads % 32 == 0, NAMED_BARRIER_OPERANDS, id, threads);
  __syncwarp();
  Atomic<u32>& barrier = cta->named_barriers[id];
  u32 seen = 0;
  if (lane_index() == 0) {
    __threadfence_block();
    u32 next;
    do {
      seen = barrier.get();
      next = (seen & 0xffff) + 32 >= threads ? (seen | 0xffff) + 1 : seen + 32;
    } while (atomicCAS_block(&barrier.value, seen, next) != seen);
  }
  u32 generation = __shfl_sync(ALL_LANES, seen, 0) >> 16;
  if (waits) {
    block_until(cta, AT_NAMED_BARRIER | generation << 4 | id, [&] { return barrier.get() >> 16 != generation; });
    after_wait(cta);
  }
  __syncwarp();
}

HOOK void emu_fence_before_sync(Cta* cta) { debts(cta) &= ~FENCE_BEFORE; }

HOOK void emu_fence_after_sync(Cta* cta) { debts(cta) &= ~FENCE_AFTER; }

// MMAs read SMEM through the async proxy, which sees an ordinary store only after its thread's proxy fence.
HOOK void emu_smem_store(Cta* cta, u32 address) {
  Reconverge at_return;
  u32 page = in_own_window(address) / SMEM_PAGE_BYTES % SMEM_PAGES, bit = 1u << page % 32;
  u32& pages = cta->threads[threadIdx.x].unfenced_pages[page / 32];
  if (!(pages & bit)) atomicAdd_block(&cta->unfenced_writers[page].value, 1);
  pages |= bit;
}

__device__ inline void forget_stores(Cta* cta) {
  for (u32 word = 0; word < SMEM_PAGES / 32; word++) {
    u32& pages = cta->threads[threadIdx.x].unfenced_pages[word];
    for (; pages; pages &= pages - 1) atomicSub_block(&cta->unfenced_writers[word * 32 + __ffs(pages) - 1].value, 1);
  }
}

HOOK void emu_proxy_fence(Cta* cta) {
  Reconverge at_return;
  forget_stores(cta);
  debts(cta) &= ~FENCE_PROXY;
}

// A thread cannot fence a cp.async that has not landed. So whoever waits at this barrier owes the fence, for all of it.
HOOK void emu_gathered(Cta* cta, u32 address) {
  Reconverge at_return;
  forget_stores(cta);
  initialized_mbarrier(cta, in_own_window(address)).follows_gathers.set(1);
}
