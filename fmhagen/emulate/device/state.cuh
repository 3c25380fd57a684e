// What the emulator knows about one CTA, and how it reports a broken rule. toolchain.py defines `Rule`, and `PAIRED`
// for a kernel of cta_group::2.
//
// The state lives in global memory because the kernels under test fill shared memory.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 MAX_WARPS = 32;
constexpr u32 TENSOR_CORE_THREADS = 128;
constexpr u32 TMEM_COLUMNS = 512;
constexpr u32 TMEM_LANES = 128;
constexpr u32 SMEM_PAGE_BYTES = 1024;
constexpr u32 SMEM_PAGES = 256;
constexpr u32 MBARRIER_SLOTS = 256;
constexpr u32 NAMED_BARRIERS = 16;
constexpr u32 QUEUE_SLOTS = 256;
constexpr u32 BULK_STORE_SLOTS = 4;
constexpr u32 POISON = 0x7fc07fc0;  // NaN as fp32, as a pair of bf16 or of fp16, and in every other FP8 value

// `peek` and `poke` order nothing else, which in a pair makes them far cheaper.
template <int SCOPE> struct Word {
  u32 value;
  __device__ u32 get() { return __nv_atomic_load_n(&value, __NV_ATOMIC_ACQUIRE, SCOPE); }
  __device__ u32 peek() { return __nv_atomic_load_n(&value, __NV_ATOMIC_RELAXED, SCOPE); }
  __device__ void set(u32 next) { __nv_atomic_store_n(&value, next, __NV_ATOMIC_RELEASE, SCOPE); }
  __device__ void poke(u32 next) { __nv_atomic_store_n(&value, next, __NV_ATOMIC_RELAXED, SCOPE); }
  __device__ u32 add(u32 amount) { return __nv_atomic_fetch_add(&value, amount, __NV_ATOMIC_RELAXED, SCOPE); }
};
using CtaWord = Word<__NV_THREAD_SCOPE_BLOCK>;
#if PAIRED
using PairWord = Word<__NV_THREAD_SCOPE_CLUSTER>;
#else
using PairWord = CtaWord;
#endif

// The head of the workspace. emulator.py writes the settings and reads the rest.
struct Report {
  u32 workspace_bytes, held_warps, late_mma, lenient;
  u32 rule, cta, warp, detail[2];
  u32 stands[MAX_WARPS];  // for a deadlock. A pair has half of them for each CTA
};

// Where a warp stands, in one word so that the scheduler reads it at once: the kind in the top byte.
enum Stand : u32 {
  RUNNING = 0,
  AT_MBARRIER = 1u << 24,       // | parity << 23 | offset in SMEM
  AT_NAMED_BARRIER = 2u << 24,  // | generation << 4 | id
  HELD = 3u << 24,              // | ticket
  EXITED = 4u << 24,
  AT_CLUSTER_BARRIER = 5u << 24,  // | phase
  POLLING = 6u << 24,             // global memory, which another CTA may write
  BYTES_DUE = 7u << 24,           // at an mbarrier that has all its arrivals
};
constexpr u32 STAND_DETAIL = (1u << 24) - 1;

// The hardware runs the mbarrier; this counts along, to tell who is blocked and who has run a phase ahead.
struct Mbarrier {
  u32 address, count;
  PairWord arrivals, phases_seen;
  CtaWord follows_gathers;
  PairWord takes_pair_copies, bytes, phases_forwarded;  // see pair_copy.cuh
  u32 phases_armed;
};

struct Command {
  enum Kind : u32 { MMA_FROM_SMEM, MMA_FROM_TMEM, COPY, COMMIT } kind;
  u32 target;  // the first column written, or the commit's mbarrier
  u32 shape;   // the instruction descriptor, the rows of a copy, or a bit for each CTA that a commit signals
  bool accumulate, is_fp8;
  u64 a, b;  // matrix descriptors; A's first column if it is in TMEM
};

// The waits and fences that a thread owes before its next signal or tensor-memory operation.
enum Debt : u32 {
  WAIT_LD = 1,
  WAIT_ST = 2,
  FENCE_BEFORE = 4,
  FENCE_AFTER = 8,
  FENCE_PROXY = 16,
  FENCE_INIT = 32,
  // One lane issues a TMA store and waits for it, but all of a warp's write its source.
  SYNC_BEFORE_BULK_STORE = 64,
  SYNC_AFTER_BULK_WAIT = 128,
};

struct BulkStore {
  enum Kind : u32 { TILE, BYTES, FLOAT_SUM } kind;
  u32 source, group;
  u32 place[4];  // a tile's coordinates, or else the size
  u64 target;    // a tile's tensor map, or else an address
};

struct Thread {
  u32 debts, cluster_phase, sleeps;
  u32 stores_issued, stores_performed, store_groups;
  u32 unfenced_pages[SMEM_PAGES / 32];
};

struct Cta;

struct Control {
  Report* report;
  Cta *leader, *peer;  // without a pair, both are the CTA itself
  u32 held_warps, late_mma, lenient, smem_begin, smem_end;
  PairWord aborted;

  PairWord stands[MAX_WARPS], tickets[MAX_WARPS], exited_lanes[MAX_WARPS], exited_threads;
  Mbarrier mbarriers[MBARRIER_SLOTS];
  PairWord named_barriers[NAMED_BARRIERS];  // generation << 16 | threads that have arrived

  PairWord allocated_columns, relinquished, released;
  CtaWord loading[TMEM_COLUMNS], storing[TMEM_COLUMNS];  // a bit for each warp with an access in flight
  CtaWord unfenced_writers[SMEM_PAGES];

  // A pair uses the leader's.
  PairWord cluster_arrivals;
  PairWord issued, completed;  // the commands between the two are in flight
  u32 issuer;                  // its thread index + 1
  PairWord orders, obeyed;     // how many batches the second CTA's tensor core has been given, and has run

  u32 batch_first, batch;  // the scheduler's order to the tensor core
  Thread threads[MAX_WARPS * 32];
};

struct Cta : Control {
  u32 lock;
  Command queue[QUEUE_SLOTS];
  BulkStore bulk_stores[MAX_WARPS * 32][BULK_STORE_SLOTS];
  u32 tmem[TMEM_COLUMNS][TMEM_LANES];
};

__device__ inline u32 warp_index() { return threadIdx.x / 32; }
__device__ inline u32 lane_index() { return threadIdx.x % 32; }
__device__ inline u32 cta_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
__device__ inline u32 kernel_threads() { return blockDim.x - TENSOR_CORE_THREADS; }
__device__ inline u32& debts(Cta* cta) { return cta->threads[threadIdx.x].debts; }

// An address in the cluster's window carries the CTA's rank in its top byte.
__device__ inline u32 in_own_window(u32 address) { return address & 0xffffff; }
__device__ inline u32 in_window(u32 rank, u32 address) { return rank << 24 | in_own_window(address); }
__device__ inline u32 own_rank() { return PAIRED ? blockIdx.x % 2 : 0; }
__device__ inline Cta* cta_of_rank(Cta* cta, u32 rank) { return rank == own_rank() ? cta : cta->peer; }
__device__ inline Cta* leader_of(Cta* cta) { return PAIRED ? cta->leader : cta; }
__device__ inline bool has_exited(Cta* cta) { return cta->exited_threads.peek() == kernel_threads(); }

// Keeps the launch's first fault and winds the CTA down. A trap would cost the process its CUDA context.
__device__ __noinline__ bool record_fault(Cta* cta, Rule rule, u32 warp, u32 first, u32 second) {
  Report* report = cta->report;
  bool is_first = !cta->aborted.get() && atomicCAS(&report->rule, 0, rule) == 0;
  if (is_first) {
    report->cta = cta_index();
    report->warp = warp;
    report->detail[0] = first;
    report->detail[1] = second;
  }
  cta->aborted.set(1);
  cta->peer->aborted.set(1);
  return is_first;
}

__device__ inline void count_exit(Cta* cta) {
  cta->exited_threads.add(1);
  cta->exited_lanes[warp_index()].add(1);
}

__device__ inline void leave_if_aborted(Cta* cta) {
  if (cta->aborted.peek()) {
    count_exit(cta);
    asm volatile("exit;");
  }
}

// For the kernel's threads: does not return unless `holds`.
__device__ inline void require(Cta* cta, bool holds, Rule rule, u32 first = 0, u32 second = 0) {
  if (!holds) {
    record_fault(cta, rule, warp_index(), first, second);
    leave_if_aborted(cta);
  }
}
