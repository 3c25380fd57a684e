// TMA loads of cta_group::2, whose bytes count at the leader's mbarrier. Hopper's must count in the CTA that they fill.
//
// So the second CTA's loads count at its own mbarrier of the same offset, which such kernels leave unused. Its tensor
// core expects half of the leader's bytes there, and passes them on when they have come.
#pragma once
#include "barriers.cuh"

HOOK void emu_pair_copy(Cta* cta, u32 address) {
  Reconverge at_return;
  Mbarrier& own = initialized_mbarrier(cta, in_window(own_rank(), address));
  require(cta, address >> 24 == 0 && own.count == 1, PAIR_COPY_BARRIER, own.address - cta->smem_begin);
  own.takes_pair_copies.poke(1);
}

// By a warp of the second CTA.
__device__ inline void forward_bytes(Cta* cta) {
  for (u32 slot = lane_index(); slot < MBARRIER_SLOTS; slot += 32) {
    Mbarrier &own = cta->mbarriers[slot], &leading = cta->leader->mbarriers[slot];
    if (!own.takes_pair_copies.peek() || leading.arrivals.get() == leading.phases_forwarded.peek()) continue;
    u32 phase = leading.phases_forwarded.peek(), half = leading.bytes.peek() / 2;
    if (own.phases_armed == phase) arrive_expecting(in_window(1, own.address), half);
    own.phases_armed = phase + 1;
    if (!has_completed(in_window(1, own.address), phase & 1)) continue;
    leading.phases_forwarded.set(phase + 1);
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(own.address), "r"(half) : "memory");
  }
  __syncwarp();
}

// Phases that need nothing more of any warp.
__device__ inline u32 phases_due(Mbarrier& barrier) {
  return PAIRED && barrier.takes_pair_copies.peek() ? barrier.phases_forwarded.peek() : phases_arrived(barrier);
}
