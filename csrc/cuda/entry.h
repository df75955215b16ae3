// The persistent kernel: one block on each SM, whose compute and loader warps walk the same list.
#pragma once

#include "cuda/ring.h"

namespace mpk {

// Finds this worker's stages in the table. A warp holds 32 rows, and has the next 32 on their way.
class StageFinder {
 public:
  struct Found {
    int stage;
    u32 routine, first_task, workers, tasks, first_slot;
    SlotRow slot;  // this lane's
  };

  MPK_INLINE StageFinder(const Table& table, int routines) : table_(table), routines_(routines) {
    ahead_ = table.stages[lane_id()];
  }

  MPK_INLINE Found next() {
    while (mine_ == 0) {
      first_ += 32;
      if (first_ >= kStages) return {kStages};
      row_ = ahead_;
      ahead_ = table_.stages[first_ + 32 + lane_id()];
      mine_ = __ballot_sync(~0u, first_task(row_, blockIdx.x) < row_.workers && row_.function < routines_);
    }
    const int at = __ffs(mine_) - 1;
    mine_ &= mine_ - 1;
    const auto of_row = [&](u32 field) { return __shfl_sync(~0u, field, at); };
    const u32 first_slot = of_row(row_.first_slot);
    return {first_ + at,
            of_row(row_.function),
            of_row(first_task(row_, blockIdx.x)),
            of_row(row_.workers),
            of_row(row_.tasks),
            first_slot,
            table_.slots[first_slot + lane_id()]};
  }

 private:
  const Table& table_;
  const int routines_;
  int first_ = -32;
  u32 mine_ = 0;
  StageRow row_, ahead_;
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
MPK_INLINE void work(Worker& w, StageFinder& finder, StageFinder::Found upcoming) {
  while (upcoming.stage < kStages) {
    const StageFinder::Found now = upcoming;
    const Slots slots{resolve(now.slot), w.table().slots + now.first_slot};
    upcoming = finder.next();
    w.stage = now.stage;
    jitter(w);
    w.mark(kIsLoader ? kLoadBegan : kBegan);
    if constexpr (!kIsLoader) w.mark(kReceived), w.mark(kPrepared), w.mark(kStreamed), w.starved_ns = 0;
    MPK_ROLLED for (u32 task = now.first_task; task < now.tasks; task += now.workers) {
      with_routine(now.routine, [&](auto routine) {
        using Routine = decltype(routine);
        if constexpr (kIsLoader) {
          Routine::Primitive::template stream<Routine>(w, slots, task);
        } else {
          Routine::run(w, slots, task);
        }
      });
      __syncwarp();
      if constexpr (!kIsLoader) w.sync();  // the next task reuses the locals
    }
    w.mark(kIsLoader ? kLoadEnded : kEnded);
    if constexpr (!kIsLoader) w.record(kStarved, w.starved_ns);
  }
}

// Whoever stored junk has seen the fault by now, so the last store to any result is poison.
MPK_INLINE void report_fault(const Worker& w) {
  const u32 fault = w.fault();
  if (fault == kNoFault) return;
  *static_cast<volatile u32*>(w.launch.header.fault) = fault;
  for (const SlotRow& result : w.table().poisoned) {
    for (u64 at = lane_id(); at < offset_of(result); at += 32)
      buffer_pointers()[result.buffer][at] = char(kUnwrittenByte);
  }
}

}  // namespace mpk

extern "C" __global__ void __launch_bounds__(mpk::kThreads + mpk::kLoaders, 1)
    mpk_step(const __grid_constant__ mpk::Launch launch) {
  using namespace mpk;
  Worker w{launch};
  const bool is_loader = threadIdx.x >= kThreads;
  StageFinder finder(w.table(), is_loader ? kStreamingRoutines : 1 << 16);
  for (int at = threadIdx.x; at < kBuffers; at += kThreads + kLoaders)
    buffer_pointers()[at] = launch.buffers[at];
  if (int(threadIdx.x) < kRingTiles) ring::initialize(threadIdx.x);
  const StageFinder::Found first = finder.next();
  __syncthreads();
  if (!is_loader) {
    work<false>(w, finder, first);
    if (warp_id() == 0) report_fault(w);
  } else if constexpr (kLoaders > 0) {
    w.hidden_zero = w.table().stages[lane_id()].workers >> 31;
    work<true>(w, finder, first);
    ptx::wait_for_copies();
  }
}
