// The persistent kernel: one block on each SM, whose compute and loader warps walk the same list.
#pragma once

#include "cuda/calls.h"
#include "cuda/ring.h"
#include "cuda/wgmma.h"

namespace mpk {

// Of each thread, at the launch.
constexpr int kRegisters = 65536 / (kThreads + kLoaders) / 8 * 8;

// A row of the table as it was loaded. Taken apart, it would need a register for each field.
template <class Row>
struct Held {
  u32 words[sizeof(Row) / 4];

  MPK_INLINE void load(const Row* from) {
    ptx::load_early<sizeof(Row)>(words, reinterpret_cast<const char*>(from));
  }

  MPK_INLINE Row operator*() const {
    Row row;
    memcpy(&row, words, sizeof(Row));
    return row;
  }
};

// Before Hopper, and beside warpgroups' sums, registers are too scarce to hold an address for a whole stage.
constexpr bool kHoldsAddress = ptx::kIsHopperOrLater && kLentRegisters == 0;

// Finds this worker's stages in the table. A warp holds 32 rows, one in each lane, and looks one stage ahead.
class StageFinder {
 public:
  struct Found {
    int stage;
    u32 routine, first_task, workers, tasks;
    Addresses addresses;
  };

  MPK_INLINE StageFinder(const Table& table, int routines) : table_(&table), routines_(routines) {
    look_ahead();
  }

  MPK_INLINE bool has_next() const { return mine_ != 0; }

  MPK_INLINE Found next() {
    if constexpr (!kHoldsAddress) address_.load(next_address());
    const StageRow row = *row_;
    const Found found{first_ + __ffs(mine_) - 1,
                      of_next(row.function),
                      of_next(first_task(row, blockIdx.x)),
                      of_next(row.workers),
                      of_next(row.tasks),
                      {resolve(*address_), table_->addresses + of_next(row.first_address)}};
    mine_ &= mine_ - 1;
    look_ahead();
    return found;
  }

 private:
  MPK_INLINE u32 of_next(u32 field) const { return __shfl_sync(~0u, field, __ffs(mine_) - 1); }

  MPK_INLINE const AddressRow* next_address() const {
    return table_->addresses + of_next((*row_).first_address) + lane_id();
  }

  MPK_INLINE void look_ahead() {
    while (mine_ == 0) {
      first_ += 32;
      if (first_ >= kStages) return;
      row_.load(table_->stages + first_ + lane_id());
      ptx::prefetch(table_->stages + first_ + 32 + lane_id());
      const StageRow row = *row_;
      mine_ = __ballot_sync(~0u, first_task(row, blockIdx.x) < row.workers && row.function < routines_);
    }
    if constexpr (kHoldsAddress) {
      address_.load(next_address());
    } else {
      ptx::prefetch(next_address());
    }
  }

  const Table* table_;
  int routines_;
  int first_ = -32;
  u32 mine_ = 0;  // the rows held that are yet to run
  Held<StageRow> row_ = {};
  Held<AddressRow> address_ = {};  // this lane's, of the next stage
};

// In tests, delays warps at random, which must change no result.
MPK_INLINE void jitter(const Worker& w) {
  const u64 seed = w.launch.header.chaos_seed;
  if (__builtin_expect(seed != 0, 0)) {
    const u32 draw = scramble(seed + (u64(w.stage) << 32 | blockIdx.x << 8 | warp_id()));
    if (draw % 4 == 0) __nanosleep(draw / 4 % 20000);
  }
}

template <bool kIsLoader>
MPK_INLINE void work(Worker& w, StageFinder& finder) {
  while (finder.has_next()) {
    const StageFinder::Found now = finder.next();
    w.stage = now.stage;
    jitter(w);
    w.mark(kIsLoader ? kLoadBegan : kBegan);
    if constexpr (!kIsLoader) w.mark(kReceived), w.mark(kPrepared), w.mark(kStreamed), w.starved_ns = 0;
    MPK_ROLLED for (u32 task = now.first_task; task < now.tasks; task += now.workers) {
      with_routine(now.routine, [&](auto routine) {
        using Routine = decltype(routine);
        if constexpr (!kIsCalled<Routine>) {
          run_task<Routine, kIsLoader>(w, now.addresses, task);
        } else {
          static_cast<WorkerState&>(w) = call_task<Routine, kIsLoader>(w.launch, w, now.addresses, task);
        }
      });
      __syncwarp();
      if constexpr (!kIsLoader) w.sync();  // the next task reuses the locals
    }
    w.mark(kIsLoader ? kLoadEnded : kEnded);
    if constexpr (!kIsLoader) w.record(kStarved, w.starved_ns);
  }
}

constexpr int kAllRoutines = 1 << 16;

// A register that both roles hold must be among the loaders' few, where a warpgroup's sums lie. So each role
// then finds its stages anew.
template <bool kIsLoader>
MPK_INLINE void take_role(Worker& w, StageFinder& finder) {
  if constexpr (kLentRegisters > 0) {
    constexpr int kLost = kWarps * kLentRegisters / (kLoaderWarps ? kLoaderWarps : 1);
    ptx::set_registers<kRegisters + (kIsLoader ? -kLost : kLentRegisters), !kIsLoader>();
    finder = StageFinder(w.table(), kIsLoader ? kStreamingRoutines : kAllRoutines);
  }
}

// Whether an earlier launch may have left a fault on the host, whose memory is too far away to read each
// time.
__device__ u32 may_have_fault;

// Until the host has reported a fault, every launch shares it: its inputs may be junk.
MPK_INLINE void inherit_fault(const Worker& w) {
  if (*static_cast<volatile u32*>(w.launch.header.fault) == kNoFault) {
    may_have_fault = 0;
  } else {
    atomicMin(reinterpret_cast<u32*>(w.arena() + kFaultAt), kAlarmed);
  }
}

// By one warp. A buffer that holds a whole vector is aligned to one.
MPK_INLINE void poison(char* buffer, u64 bytes) {
  constexpr u32 kWord = kUnwrittenByte * 0x01010101u;
  const u32 vector[] = {kWord, kWord, kWord, kWord};
  MPK_ROLLED for (u64 at = lane_id() * 16; at + 16 <= bytes; at += 32 * 16)
      ptx::store_relaxed<16>(buffer + at, vector);
  if (lane_id() < bytes % 16) buffer[bytes - 1 - lane_id()] = char(kUnwrittenByte);
}

// Whoever stored junk has seen the fault by now, so the last store to any result is poison.
MPK_INLINE void report_fault(const Worker& w) {
  u32 fault = w.fault();
  if constexpr (kRanks > 1) fault = min(fault, is_alarmed(w.launch) ? kAlarmed : kNoFault);
  if (fault == kNoFault) return;
  volatile u32* const on_host = w.launch.header.fault;
  // An alarm ends the launches that follow too, and they must not hide its cause.
  if (fault < *on_host) *on_host = fault;
  if constexpr (kRanks == 1) may_have_fault = 1;
  MPK_ROLLED for (const AddressRow& result : w.table().poisoned)
      poison(buffer_pointers()[result.buffer], offset_of(result));
}

}  // namespace mpk

extern "C" __global__ void __launch_bounds__(mpk::kThreads + mpk::kLoaders, 1)
    mpk_step(const __grid_constant__ mpk::Launch launch) {
  using namespace mpk;
  Worker w{{}, launch};
  const bool is_loader = threadIdx.x >= kThreads;
  // Its two trips to memory overlap the other warps' two for the table. Ranks have their alarm instead.
  u32 may_inherit = 0;
  if (kRanks == 1 && threadIdx.x == 0)
    ptx::load_relaxed<4>(&may_inherit, reinterpret_cast<const char*>(&may_have_fault));
  StageFinder finder(w.table(), is_loader ? kStreamingRoutines : kAllRoutines);
  for (int at = threadIdx.x; at < kBuffers; at += kThreads + kLoaders)
    buffer_pointers()[at] = launch.buffers[at];
  if constexpr (kRingTiles > 0) {  // ptxas crashes on barriers that it alone finds dead
    if (threadIdx.x < kRingTiles) ring::initialize(threadIdx.x);
  }
  if (kRanks > 1 && threadIdx.x == 0) next_tag() = first_tag(launch);
  if (__builtin_expect(may_inherit, 0)) inherit_fault(w);
  __syncthreads();
  if (!is_loader) {
    take_role<false>(w, finder);
    work<false>(w, finder);
    if (warp_id() == 0) report_fault(w);
  } else if constexpr (kLoaders > 0) {
    take_role<true>(w, finder);
    w.hidden_zero = w.table().stages[lane_id()].workers >> 31;
    work<true>(w, finder);
    ptx::wait_for_copies();
  }
}
