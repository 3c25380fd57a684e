// Waits, signals and fences: where warps are held back, and where their debts fall due.
#pragma once
#include "state.cuh"

constexpr u32 POLL_NS = 200;

// A warp that the schedule holds back stops here until nothing else in the CTA can move.
__device__ inline void pause_if_held(Cta* cta) {
  u32 warp = warp_index();
  if (!(cta->held_warps >> warp & 1)) return;
  u32 ticket = cta->tickets[warp].peek();
  while (cta->tickets[warp].peek() == ticket) {
    cta->stands[warp].poke(HELD | (ticket & STAND_DETAIL));
    leave_if_aborted(cta);
    __nanosleep(POLL_NS);
  }
  cta->stands[warp].poke(RUNNING);
}

template <typename Ready> __device__ inline void block_until(Cta* cta, u32 stand, Ready ready) {
  leave_if_aborted(cta);
  if (ready()) return;
  do {
    // Written on every round, because other lanes of the warp may have stood elsewhere in between.
    cta->stands[warp_index()].poke(stand);
    leave_if_aborted(cta);
    __nanosleep(POLL_NS);
  } while (!ready());
  cta->stands[warp_index()].poke(RUNNING);
}

__device__ inline void after_wait(Cta* cta) {
  debts(cta) |= FENCE_AFTER;
  cta->threads[threadIdx.x].sleeps = 0;
  pause_if_held(cta);
}

__device__ inline void before_signal(Cta* cta) {
  leave_if_aborted(cta);
  u32 owed = cta->lenient ? 0 : debts(cta);
  require(cta, !(owed & WAIT_LD), SIGNAL_BEFORE_WAIT_LD);
  require(cta, !(owed & WAIT_ST), SIGNAL_BEFORE_WAIT_ST);
  require(cta, !(owed & FENCE_BEFORE), SIGNAL_BEFORE_FENCE);
  require(cta, !(owed & FENCE_INIT), SIGNAL_BEFORE_INIT_FENCE);
}

__device__ inline Mbarrier& mbarrier_slot(Cta* cta, u32 address) {
  return cta->mbarriers[address / 8 % MBARRIER_SLOTS];
}

__device__ inline u32 cluster_phases(Cta* cta) {
  return leader_of(cta)->cluster_arrivals.peek() / (kernel_threads() << PAIRED);
}

// The address may be in either CTA of a pair.
__device__ inline Mbarrier& initialized_mbarrier(Cta* cta, u32 address) {
  Cta* owner = cta_of_rank(cta, address >> 24);
  u32 offset = in_own_window(address) - cta->smem_begin;
  Mbarrier& barrier = mbarrier_slot(owner, address);
  require(cta, owner == cta || cluster_phases(cta), PEER_BEFORE_CLUSTER_BARRIER, offset);
  require(cta, barrier.count && barrier.address == in_own_window(address), MBARRIER_UNINITIALIZED, offset);
  require(cta, owner == cta || cta->lenient || !has_exited(owner), PEER_HAS_EXITED, offset);
  return barrier;
}

// Phases that have all their arrivals. The last of them may still be waiting for bytes.
__device__ inline u32 phases_arrived(Mbarrier& barrier) { return barrier.arrivals.peek() / barrier.count; }

// The ISA lets a phase begin only once some wait has seen the one before it end. False if this arrival is too early.
__device__ inline bool count_arrival(Cta* cta, Mbarrier& barrier, u32 count) {
  u32 phase = barrier.arrivals.add(count) / barrier.count;
  return cta->lenient || barrier.phases_seen.peek() >= phase;
}

__device__ inline void arrive(u32 address, u32 count) {
  if (address >> 24 == own_rank())
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(count) : "memory");
  else
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0], %1;" ::"r"(address), "r"(count) : "memory");
}

__device__ inline void arrive_expecting(u32 address, u32 bytes) {
  if (address >> 24 == own_rank())
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  else
    asm volatile("mbarrier.arrive.expect_tx.release.cluster.shared::cluster.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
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
  u32 own = in_own_window(address);
  Mbarrier& barrier = mbarrier_slot(cta, own);
  require(cta, !barrier.count || barrier.address == own, MBARRIERS_TOO_SCATTERED, own - cta->smem_begin);
  barrier = {own, count};
  debts(cta) |= FENCE_INIT;
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
}

HOOK void emu_mbarrier_arrive(Cta* cta, u32 address, u32 count) {
  Reconverge at_return;
  before_signal(cta);
  Mbarrier& barrier = initialized_mbarrier(cta, address);
  require(cta, count_arrival(cta, barrier, count), MBARRIER_OVERRUN, barrier.address - cta->smem_begin);
  // The leader's MMA warp cannot fence what has landed in this CTA.
  require(cta, address >> 24 == own_rank() || cta->lenient || !(debts(cta) & FENCE_PROXY), GATHER_BEFORE_FENCE);
  arrive(address, count);
  pause_if_held(cta);
}

// No pause here: until the copy is issued, the warps that wait for its bytes would look as if they could move.
HOOK void emu_mbarrier_arrive_expecting(Cta* cta, u32 address, u32 bytes) {
  Reconverge at_return;
  before_signal(cta);
  Mbarrier& barrier = initialized_mbarrier(cta, address);
  if (PAIRED) {
    barrier.bytes.poke(bytes);
    __threadfence();
  }
  require(cta, count_arrival(cta, barrier, 1), MBARRIER_OVERRUN, barrier.address - cta->smem_begin);
  arrive_expecting(address, bytes);
}

HOOK void emu_mbarrier_wait(Cta* cta, u32 address, u32 parity) {
  Reconverge at_return;
  require(cta, address >> 24 == own_rank(), WAIT_IN_PEER, in_own_window(address) - cta->smem_begin);
  Mbarrier& barrier = initialized_mbarrier(cta, address);
  u32 stand = AT_MBARRIER | (parity & 1) << 23 | (barrier.address - cta->smem_begin);
  block_until(cta, stand, [&] { return has_completed(address, parity); });
  u32 phases = phases_arrived(barrier);
  if ((phases ^ parity) & 1 && barrier.phases_seen.peek() < phases) {
    atomicMax(&barrier.phases_seen.value, phases);
    PAIRED ? __threadfence() : __threadfence_block();
  }
  if (barrier.follows_gathers.get()) debts(cta) |= FENCE_PROXY;
  after_wait(cta);
}

// Named barriers are kept in software, so that a warp stuck at one can be named, and let go.
HOOK void emu_named_barrier(Cta* cta, u32 id, u32 threads, u32 waits) {
  before_signal(cta);
  require(cta, id < NAMED_BARRIERS && threads && threads % 32 == 0, NAMED_BARRIER_OPERANDS, id, threads);
  __syncwarp();
  PairWord& barrier = cta->named_barriers[id];
  u32 seen = 0;
  if (lane_index() == 0) {
    __threadfence_block();
    u32 next;
    do {
      seen = barrier.peek();
      next = (seen & 0xffff) + 32 >= threads ? (seen | 0xffff) + 1 : seen + 32;
    } while (atomicCAS(&barrier.value, seen, next) != seen);
  }
  u32 generation = __shfl_sync(ALL_LANES, seen, 0) >> 16;
  if (waits) {
    block_until(cta, AT_NAMED_BARRIER | generation << 4 | id, [&] { return barrier.peek() >> 16 != generation; });
    __threadfence_block();
    debts(cta) &= ~(SYNC_BEFORE_BULK_STORE | SYNC_AFTER_BULK_WAIT);
    after_wait(cta);
  }
  __syncwarp();
}

// So is the cluster's barrier, in which the emulator's own warps have no part.
HOOK void emu_cluster_arrive(Cta* cta) {
  Reconverge at_return;
  before_signal(cta);
  __threadfence();
  leader_of(cta)->cluster_arrivals.add(1);
}

HOOK void emu_cluster_wait(Cta* cta) {
  Reconverge at_return;
  u32 phase = cta->threads[threadIdx.x].cluster_phase++;
  block_until(cta, AT_CLUSTER_BARRIER | phase, [&] { return cluster_phases(cta) > phase; });
  __threadfence();
  after_wait(cta);
}

// A warp that sleeps is polling global memory. What it waits for may be held back in its own CTA, or lost to a fault.
HOOK void emu_sleep(Cta* cta) {
  constexpr u32 SLEEP_NS = 4000, MOST_SLEEPS = 1 << 21;
  Reconverge at_return;
  cta->stands[warp_index()].poke(POLLING);
  __nanosleep(SLEEP_NS);
  cta->stands[warp_index()].poke(RUNNING);
  bool hopeful = ++cta->threads[threadIdx.x].sleeps < MOST_SLEEPS && !*static_cast<volatile u32*>(&cta->report->rule);
  require(cta, hopeful, ENDLESS_POLLING);
}

HOOK void emu_init_fence(Cta* cta) { debts(cta) &= ~FENCE_INIT; }

HOOK void emu_warp_sync(Cta* cta) { debts(cta) &= ~(SYNC_BEFORE_BULK_STORE | SYNC_AFTER_BULK_WAIT); }

HOOK void emu_fence_before_sync(Cta* cta) { debts(cta) &= ~FENCE_BEFORE; }

HOOK void emu_fence_after_sync(Cta* cta) { debts(cta) &= ~FENCE_AFTER; }

// MMAs read SMEM through the async proxy, which sees an ordinary store only after its thread's proxy fence.
HOOK void emu_smem_store(Cta* cta, u32 address) {
  Reconverge at_return;
  require(cta, cta->lenient || !(debts(cta) & SYNC_AFTER_BULK_WAIT), STORE_BEFORE_WARP_SYNC);
  debts(cta) |= SYNC_BEFORE_BULK_STORE;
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
  initialized_mbarrier(cta, address).follows_gathers.set(1);
}
