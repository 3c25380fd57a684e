// What the emulator knows about one CTA, and how it reports a broken rule. `Rule` comes from faults.py.
//
// The state lives in global memory because the kernels under test fill shared memory. Only the CTA's own threads
// touch it, so block-scope atomics are enough.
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
constexpr u32 POISON = 0x7fc07fc0;  // NaN as fp32, and as a pair of bf16 or of fp16

template <typename T> struct Atomic {
  T value;
  __device__ T get() { return __nv_atomic_load_n(&value, __NV_ATOMIC_ACQUIRE, __NV_THREAD_SCOPE_BLOCK); }
  __device__ void set(T next) { __nv_atomic_store_n(&value, next, __NV_ATOMIC_RELEASE, __NV_THREAD_SCOPE_BLOCK); }
};

// The head of the workspace. emulator.py writes the settings and reads the rest.
struct Report {
  u32 workspace_bytes, held_warps, late_mma, lenient;
  u32 rule, cta, warp, detail[2];
  u32 stands[MAX_WARPS];  // for a deadlock
};

// Where a warp stands, in one word so that the scheduler reads it at once: the kind in the top byte.
enum Stand : u32 {
  RUNNING = 0,
  AT_MBARRIER = 1u << 24,       // | parity << 23 | offset in SMEM
  AT_NAMED_BARRIER = 2u << 24,  // | generation << 4 | id
  HELD = 3u << 24,              // | ticket
  EXITED = 4u << 24,
};
constexpr u32 STAND_DETAIL = (1u << 24) - 1;

// The hardware runs the mbarrier; this counts along, to tell who is blocked and who has run a phase ahead.
struct Mbarrier {
  u32 address, count;
  Atomic<u32> arrivals, phases_seen;
  Atomic<u32> follows_gathers;
};

struct Command {
  enum Kind : u32 { MMA_FROM_SMEM, MMA_FROM_TMEM, COMMIT } kind;
  u32 target;  // the accumulator's first column, or the commit's mbarrier
  u32 shape;   // the instruction descriptor
  u32 accumulate;
  u64 a, b;  // matrix descriptors; A's first column if it is in TMEM
};

// The waits and fences that a thread owes before its next signal or tensor-memory operation.
enum Debt : u32 { WAIT_LD = 1, WAIT_ST = 2, FENCE_BEFORE = 4, FENCE_AFTER = 8, FENCE_PROXY = 16 };

struct BulkStore {
  u64 tensor_map;
  u32 coordinates[4], source, group;
};

struct Thread {
  u32 debts;
  u32 stores_issued, stores_performed, store_groups;
  u32 unfenced_pages[SMEM_PAGES / 32];
};

struct Control {
  Report* report;
  u32 held_warps, late_mma, lenient, smem_begin, smem_end;
  Atomic<u32> aborted;

  Atomic<u32> stands[MAX_WARPS], tickets[MAX_WARPS], exited_lanes[MAX_WARPS];
  Mbarrier mbarriers[MBARRIER_SLOTS];
  Atomic<u32> named_barriers[NAMED_BARRIERS];  // generation << 16 | threads that have arrived

  Atomic<u32> allocated_columns, relinquished;
  Atomic<u32> loading[TMEM_COLUMNS], storing[TMEM_COLUMNS];  // a bit for each warp with an access in flight
  Atomic<u32> unfenced_writers[SMEM_PAGES];

  Atomic<u32> issued, completed;  // the commands between the two are in flight
  u32 issuer;                     // its thread index + 1
  u32 batch;                      // the scheduler's order to the tensor core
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
  return is_first;
}

__device__ inline void count_exit(Cta* cta) { atomicAdd_block(&cta->exited_lanes[warp_index()].value, 1); }

__device__ inline void leave_if_aborted(Cta* cta) {
  if (cta->aborted.get()) {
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
