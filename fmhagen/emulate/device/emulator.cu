// A software tensor core for sm_90a, written from the PTX ISA. retarget.py calls the functions marked HOOK.
//
// The launch gains four warps. They run the MMAs, and the first of them is also the CTA's scheduler: it decides when a
// late MMA or a held warp may go, and notices when nobody can. In a pair, the leader's decides for both CTAs.
#include "bulk_store.cuh"
#include "pair_copy.cuh"
#include "tensor_core.cuh"

// Counted in polls of about a microsecond, not on a clock, so that time spent on another process does not count.
constexpr u32 DEADLOCK_POLLS = 1 << 13;  // every warp is blocked
constexpr u32 STALL_POLLS = 1 << 20;     // some warp looks able to move, but waits for bytes that never come
constexpr u32 BYTES_POLLS = 1 << 7;      // a held warp of the other CTA may have yet to send them
constexpr u32 DRAIN_NS = 100'000;        // for the copies that an aborted CTA leaves in flight
constexpr u32 SHUT_DOWN = ~0u;

// The kernel's own named barriers are in software, which leaves the hardware's to the emulator.
__device__ inline void sync_tensor_core() { asm volatile("barrier.sync 1, %0;" ::"n"(TENSOR_CORE_THREADS) : "memory"); }

// Where warp `lane_index()` stands, or RUNNING if what it waited for has happened.
__device__ inline u32 settled_stand(Cta* cta) {
  u32 warp = lane_index();
  if (warp * 32 >= kernel_threads() || cta->exited_lanes[warp].peek() == 32) return EXITED;
  u32 stand = cta->stands[warp].peek(), detail = stand & STAND_DETAIL;
  bool stays = false;
  switch (stand - detail) {
    case AT_MBARRIER:
      stays = phases_due(mbarrier_slot(cta, cta->smem_begin + (detail & 0x7fffff))) % 2 == detail >> 23;
      return stays ? stand : BYTES_DUE;
    case AT_NAMED_BARRIER: stays = cta->named_barriers[detail % 16].peek() >> 16 == detail >> 4; break;
    case HELD: stays = (cta->tickets[warp].peek() & STAND_DETAIL) == detail; break;
    case AT_CLUSTER_BARRIER: stays = cluster_phases(cta) == detail; break;
    case POLLING: stays = true; break;
  }
  return stays ? stand : RUNNING;
}

// Where the warps of that number stand in both CTAs.
struct Stands {
  u32 own = RUNNING, peer = RUNNING;
  __device__ void read(Cta* cta) { own = settled_stand(cta), peer = PAIRED ? settled_stand(cta->peer) : EXITED; }
  __device__ bool any(u32 stand) const { return __any_sync(ALL_LANES, own == stand || peer == stand); }
  __device__ bool all_exited() const { return __all_sync(ALL_LANES, own == EXITED && peer == EXITED); }
};

__device__ inline u32 held_among(u32 stand) { return __ballot_sync(ALL_LANES, (stand & ~STAND_DETAIL) == HELD); }

// How many of the queued commands, from the oldest, make one pass over an accumulator.
__device__ inline u32 batch_size(Cta* cta, u32 first, u32 waiting) {
  const Command &head = cta->queue[first % QUEUE_SLOTS], &mine = cta->queue[(first + lane_index()) % QUEUE_SLOTS];
  bool joins = lane_index() < waiting && are_pipelined(head, mine) && mine.accumulate;
  u32 outside = ~(__ballot_sync(ALL_LANES, joins) | 1);
  return outside ? __ffs(outside) - 1 : 32;
}

__device__ inline void report_deadlock(Cta* cta) {
  u32 warp = lane_index() % (MAX_WARPS >> PAIRED);
  Cta* owner = warp == lane_index() ? cta : cta->peer;
  u32 stand = owner->exited_lanes[warp].peek() == 32 ? EXITED : owner->stands[warp].peek();
  bool is_first = lane_index() == 0 && record_fault(cta, DEADLOCK, 0, PAIRED, 0);
  if (__any_sync(ALL_LANES, is_first)) cta->report->stands[lane_index()] = stand;
}

__device__ inline void await_exits(Cta* cta) {
  Stands stands;
  for (u32 polls = 0; stands.read(cta), !stands.all_exited(); polls++) {
    if (polls == STALL_POLLS) __trap();  // a warp is looping without ever reaching the emulator
    __nanosleep(POLL_NS);
  }
  __nanosleep(DRAIN_NS);
}

// Returns when the tensor core has work: the number of commands to run, or SHUT_DOWN.
__device__ inline u32 schedule(Cta* cta) {
  u32 first = cta->completed.peek(), idle_polls = 0, polls = 0;
  Stands stands, last;
  while (!__any_sync(ALL_LANES, cta->aborted.peek())) {
    u32 waiting = __reduce_min_sync(ALL_LANES, cta->issued.get()) - first;
    if (waiting && (!cta->late_mma || waiting == QUEUE_SLOTS)) return batch_size(cta, first, waiting);
    stands.read(cta);
    bool due = stands.any(BYTES_DUE), moving = stands.any(RUNNING) || (due && polls < BYTES_POLLS);
    u32 own_held = held_among(stands.own), held = own_held ? own_held : held_among(stands.peer);
    __threadfence_block();
    waiting = __reduce_min_sync(ALL_LANES, cta->issued.get()) - first;
    if (waiting && !(moving || held)) return batch_size(cta, first, waiting);
    if (stands.all_exited()) return SHUT_DOWN;
    // One warp at a time, so that the warps of a role drift apart too, and the CTAs of a pair.
    if (!moving && lane_index() + 1 == __ffs(held)) (own_held ? cta : cta->peer)->tickets[lane_index()].add(1);
    idle_polls = moving || held || due || stands.any(POLLING) ? 0 : idle_polls + 1;
    polls = __any_sync(ALL_LANES, stands.own != last.own || stands.peer != last.peer) ? 0 : polls + 1;
    last = stands;
    if (idle_polls == DEADLOCK_POLLS || polls == STALL_POLLS) report_deadlock(cta);
    __nanosleep(POLL_NS);
  }
  await_exits(cta);
  return SHUT_DOWN;
}

// One warp of the leader chooses a batch. It runs commits itself.
__device__ inline void give_order(Cta* cta) {
  u32 count = schedule(cta), first = cta->completed.peek();
  for (; count != SHUT_DOWN && queued(cta, first).kind == Command::COMMIT; count = schedule(cta), first++) {
    Command commit = queued(cta, first);
    __syncwarp();
    if (core_thread() == 0) {
      cta->completed.set(first + 1);
      run_commit(cta, commit);
    }
    __syncwarp();
  }
  cta->batch_first = first, cta->batch = count;
  __syncwarp();
  if (PAIRED && core_thread() == 0) cta->orders.set(cta->orders.peek() + 1);
}

__device__ inline void take_order(Cta* cta) {
  Cta* leader = cta->leader;
  do forward_bytes(cta);
  while (__any_sync(ALL_LANES, leader->orders.peek() == leader->obeyed.peek()));
  leader->orders.get();
  cta->batch_first = leader->batch_first, cta->batch = leader->batch;
}

// By one thread of each CTA, once its share of the batch is done.
__device__ inline void finish_order(Cta* cta, u32 end, bool shuts_down) {
  if (u32 columns = shuts_down ? cta->allocated_columns.get() : 0) record_fault(cta, NEVER_RELEASED, 0, columns, 0);
  if (own_rank()) return cta->leader->obeyed.set(cta->leader->orders.peek());
  while (PAIRED && cta->obeyed.peek() != cta->orders.peek()) {}
  if (!shuts_down) return cta->completed.set(end);
  __threadfence();
  atomicExch(&cta->lock, 0);
}

__device__ __noinline__ void run_tensor_core(Cta* cta) {
  for (u32 count = 0; count != SHUT_DOWN;) {
    if (core_thread() < 32) own_rank() ? take_order(cta) : give_order(cta);
    sync_tensor_core();
    u32 first = cta->batch_first;
    count = cta->batch;
    if (count != SHUT_DOWN) run_batch(cta, first, count);
    sync_tensor_core();
    if (core_thread() == 0) finish_order(cta, first + count, count == SHUT_DOWN);
    __syncwarp();
  }
}

__device__ inline void sync_pair() {
  if (PAIRED) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
}

// CTAs share the workspace's slots; one that finds its slot taken waits for the holder to finish. A leader claims two.
__device__ inline Cta* claim_slot(Report* report) {
  constexpr u32 REPORT_BYTES = 256;
  static_assert(sizeof(Report) <= REPORT_BYTES);
  Cta* slots = reinterpret_cast<Cta*>(reinterpret_cast<char*>(report) + REPORT_BYTES);
  Cta* cta = slots + cta_index() % ((report->workspace_bytes - REPORT_BYTES) / sizeof(Cta) & ~1);
  if (threadIdx.x == 0 && !own_rank())
    while (atomicCAS(&cta->lock, 0, 1)) __nanosleep(POLL_NS);
  sync_pair();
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
  if (cluster_ctas != 1 + PAIRED || smem_begin >> 24 != own_rank()) {
    if (atomicCAS(&report->rule, 0, CLUSTER_LAUNCH) == 0) report->detail[0] = cluster_ctas;
    asm volatile("exit;");
  }
  Cta* cta = claim_slot(report);
  fill(cta, sizeof(Control), 0);
  fill(cta->tmem, sizeof(cta->tmem), POISON);
  fill(__cvta_shared_to_generic(smem_begin), smem_bytes, POISON);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  if (threadIdx.x == 0) {
    cta->report = report;
    cta->leader = cta - own_rank();
    cta->peer = cta->leader + (own_rank() ^ PAIRED);
    cta->held_warps = report->held_warps;
    cta->late_mma = report->late_mma;
    cta->lenient = report->lenient;
    cta->smem_begin = in_own_window(smem_begin);
    cta->smem_end = cta->smem_begin + smem_bytes;
  }
  sync_pair();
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
  PAIRED ? __threadfence() : __threadfence_block();
  count_exit(cta);
}
