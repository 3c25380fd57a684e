// A software tensor core for sm_90a, written from the PTX ISA. retarget.py calls the functions marked HOOK.
//
// The launch gains four warps. They run the MMAs, and the first of them is also the CTA's scheduler: it decides when a
// late MMA or a held warp may go, and notices when nobody can.
#include "bulk_store.cuh"
#include "mma.cuh"

// Counted in polls of about a microsecond, not on a clock, so that time spent on another process does not count.
constexpr u32 DEADLOCK_POLLS = 1 << 13;  // every warp is blocked
constexpr u32 STALL_POLLS = 1 << 20;     // some warp looks able to move, but waits for bytes that never come
constexpr u32 DRAIN_NS = 100'000;        // for the copies that an aborted CTA leaves in flight
constexpr u32 SHUT_DOWN = ~0u;

// The kernel's own named barriers are in software, which leaves the hardware's to the emulator.
__device__ inline void sync_tensor_core() { asm volatile("barrier.sync 1, %0;" ::"n"(TENSOR_CORE_THREADS) : "memory"); }

// Where warp `lane_index()` stands, or RUNNING if what it waited for has happened.
__device__ inline u32 settled_stand(Cta* cta) {
  u32 warp = lane_index();
  if (warp * 32 >= kernel_threads() || cta->exited_lanes[warp].get() == 32) return EXITED;
  u32 stand = cta->stands[warp].get(), detail = stand & STAND_DETAIL;
  bool stays = false;
  switch (stand - detail) {
    case AT_MBARRIER:
      stays = phases_arrived(mbarrier_slot(cta, cta->smem_begin + (detail & 0x7fffff))) % 2 == detail >> 23;
      break;
    case AT_NAMED_BARRIER: stays = cta->named_barriers[detail % 16].get() >> 16 == detail >> 4; break;
    case HELD: stays = (cta->tickets[warp].get() & STAND_DETAIL) == detail; break;
  }
  return stays ? stand : RUNNING;
}

// How many of the queued commands, from the oldest, make one pass over an accumulator.
__device__ inline u32 batch_size(Cta* cta, u32 first, u32 queued) {
  const Command &head = cta->queue[first % QUEUE_SLOTS], &mine = cta->queue[(first + lane_index()) % QUEUE_SLOTS];
  bool joins = lane_index() < queued && head.kind != Command::COMMIT && are_pipelined(head, mine) && mine.accumulate;
  u32 outside = ~(__ballot_sync(ALL_LANES, joins) | 1);
  return outside ? __ffs(outside) - 1 : 32;
}

__device__ inline void report_deadlock(Cta* cta) {
  u32 stand = cta->exited_lanes[lane_index()].get() == 32 ? EXITED : cta->stands[lane_index()].get();
  bool is_first = lane_index() == 0 && record_fault(cta, DEADLOCK, 0, 0, 0);
  if (__any_sync(ALL_LANES, is_first)) cta->report->stands[lane_index()] = stand;
}

__device__ inline void await_exits(Cta* cta) {
  for (u32 polls = 0; !__all_sync(ALL_LANES, settled_stand(cta) == EXITED); polls++) {
    if (polls == STALL_POLLS) __trap();  // a warp is looping without ever reaching the emulator
    __nanosleep(POLL_NS);
  }
  __nanosleep(DRAIN_NS);
}

// Returns when the tensor core has work: the number of commands to run, or SHUT_DOWN.
__device__ inline u32 schedule(Cta* cta) {
  u32 first = cta->completed.get(), last_stand = RUNNING, idle_polls = 0, polls = 0;
  while (!__any_sync(ALL_LANES, cta->aborted.get())) {
    u32 stand = settled_stand(cta);
    bool moving = __any_sync(ALL_LANES, stand == RUNNING), over = __all_sync(ALL_LANES, stand == EXITED);
    u32 held = __ballot_sync(ALL_LANES, (stand & ~STAND_DETAIL) == HELD);
    u32 queued = __reduce_min_sync(ALL_LANES, cta->issued.get()) - first;
    if (queued && (!cta->late_mma || queued == QUEUE_SLOTS || !(moving || held))) return batch_size(cta, first, queued);
    if (over) return SHUT_DOWN;
    // One warp at a time, so that the warps of a role drift apart too.
    if (!moving && lane_index() + 1 == __ffs(held)) atomicAdd_block(&cta->tickets[lane_index()].value, 1);
    idle_polls = moving || held ? 0 : idle_polls + 1;
    polls = __any_sync(ALL_LANES, stand != last_stand) ? 0 : polls + 1;
    last_stand = stand;
    if (idle_polls == DEADLOCK_POLLS || polls == STALL_POLLS) report_deadlock(cta);
    __nanosleep(POLL_NS);
  }
  await_exits(cta);
  return SHUT_DOWN;
}

__device__ __noinline__ void run_tensor_core(Cta* cta) {
  for (u32 first = 0;;) {
    if (core_thread() < 32) cta->batch = schedule(cta);
    sync_tensor_core();
    u32 count = cta->batch;
    if (count == SHUT_DOWN) break;
    Command head = cta->queue[first % QUEUE_SLOTS];
    if (head.kind != Command::COMMIT) run_mmas(cta, first, count);
    first += count;
    sync_tensor_core();
    if (core_thread() == 0) {
      cta->completed.set(first);
      if (head.kind == Command::COMMIT) run_commit(cta, head.target);
    }
    __syncwarp();
  }
  sync_tensor_core();
  if (core_thread() == 0) {
    if (u32 columns = cta->allocated_columns.get()) record_fault(cta, NEVER_RELEASED, 0, columns, 0);
    __threadfence();
    atomicExch(&cta->lock, 0);
  }
}

// CTAs share the workspace's slots; one that finds its slot taken waits for the holder to finish.
__device__ inline Cta* claim_slot(Report* report) {
  constexpr u32 REPORT_BYTES = 256;
  static_assert(sizeof(Report) <= REPORT_BYTES);
  Cta* slots = reinterpret_cast<Cta*>(reinterpret_cast<char*>(report) + REPORT_BYTES);
  Cta* cta = slots + cta_index() % ((report->workspace_bytes - REPORT_BYTES) / sizeof(Cta));
  if (threadIdx.x == 0)
    while (atomicCAS(&cta->lock, 0, 1)) __nanosleep(POLL_NS);
  __syncthreads();
  __threadfence();
  return cta;
}

__device__ inline void fill(void* words, u32 bytes, u32 value) {
  for (u32 i = threadIdx.x; i < bytes / 4; i += blockDim.x) static_cast<u32*>(words)[i] = value;
}

// Runs first, on every thread. The extra warps never return from it.
HOOK Cta* emu_enter(Report* report, u32 smem_begin) {
  u32 smem_bytes, cluster_ctas;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(smem_bytes));
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(cluster_ctas));
  Cta* cta = claim_slot(report);
  fill(cta, sizeof(Control), 0);
  fill(cta->tmem, sizeof(cta->tmem), POISON);
  fill(__cvta_shared_to_generic(smem_begin), smem_bytes, POISON);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  if (threadIdx.x == 0) {
    cta->report = report;
    cta->held_warps = report->held_warps;
    cta->late_mma = report->late_mma;
    cta->lenient = report->lenient;
    cta->smem_begin = in_own_window(smem_begin);
    cta->smem_end = cta->smem_begin + smem_bytes;
    if (cluster_ctas != 1) record_fault(cta, CLUSTER_LAUNCH, 0, cluster_ctas, 0);
  }
  __syncthreads();
  if (threadIdx.x >= kernel_threads()) {
    run_tensor_core(cta);
    asm volatile("exit;");
  }
  leave_if_aborted(cta);
  pause_if_held(cta);
  __syncwarp();
  return cta;
}

HOOK void emu_exit(Cta* cta) {
  finish_bulk_stores(cta);
  __threadfence_block();
  count_exit(cta);
}
