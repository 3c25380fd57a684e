// TMA stores. Each reads its SMEM as late as the ISA allows: when its thread waits for its group.
#pragma once
#include "barriers.cuh"

__device__ inline void perform_oldest_store(Cta* cta, Thread& thread) {
  const BulkStore& store = cta->bulk_stores[threadIdx.x][thread.stores_performed++ % BULK_STORE_SLOTS];
  if (store.kind == BulkStore::TILE)
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(store.target),
                 "r"(store.place[0]), "r"(store.place[1]), "r"(store.place[2]), "r"(store.place[3]), "r"(store.source)
                 : "memory");
  else if (store.kind == BulkStore::BYTES)
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(store.target), "r"(store.source),
                 "r"(store.place[0]) : "memory");
  else
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(store.target),
                 "r"(store.source), "r"(store.place[0]) : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

HOOK void emu_bulk_store(Cta* cta, u64 target, u32 x, u32 y, u32 z, u32 w, u32 source, BulkStore::Kind kind) {
  Reconverge at_return;
  // How far a tile reaches is inside the opaque tensor map, so only its first page can be checked.
  u32 start = in_own_window(source), last = start + (kind == BulkStore::TILE ? 0 : x - 1);
  for (u32 page = start / SMEM_PAGE_BYTES; page <= last / SMEM_PAGE_BYTES && !cta->lenient; page++)
    require(cta, !cta->unfenced_writers[page % SMEM_PAGES].get(), MISSING_PROXY_FENCE, start - cta->smem_begin);
  require(cta, cta->lenient || !(debts(cta) & SYNC_BEFORE_BULK_STORE), BULK_STORE_BEFORE_WARP_SYNC);
  Thread& thread = cta->threads[threadIdx.x];
  if (thread.stores_issued - thread.stores_performed == BULK_STORE_SLOTS) perform_oldest_store(cta, thread);
  u32 slot = thread.stores_issued++ % BULK_STORE_SLOTS;
  cta->bulk_stores[threadIdx.x][slot] = {kind, source, thread.store_groups, {x, y, z, w}, target};
}

HOOK void emu_bulk_commit(Cta* cta) { cta->threads[threadIdx.x].store_groups++; }

HOOK void emu_bulk_wait(Cta* cta, u32 groups_left) {
  Reconverge at_return;
  Thread& thread = cta->threads[threadIdx.x];
  thread.debts |= SYNC_AFTER_BULK_WAIT;
  while (thread.stores_performed != thread.stores_issued) {
    u32 group = cta->bulk_stores[threadIdx.x][thread.stores_performed % BULK_STORE_SLOTS].group;
    if (group + groups_left >= thread.store_groups) break;
    perform_oldest_store(cta, thread);
  }
}

__device__ inline void finish_bulk_stores(Cta* cta) {
  Thread& thread = cta->threads[threadIdx.x];
  require(cta, cta->lenient || thread.stores_performed == thread.stores_issued, EXIT_BEFORE_BULK_WAIT);
  while (thread.stores_performed != thread.stores_issued) perform_oldest_store(cta, thread);
}
