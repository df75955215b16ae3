// Sorts a task's keys in shared memory, on a block's compute threads.
#pragma once

#include "cuda/loop.h"
#include "merge_sort.h"

namespace mpk {

// Each warp draws its kWanted smallest keys from registers, one at a time. Those are then ranked by counting.
template <int kLength, int kWanted>
MPK_INLINE void select_smallest(Worker& w, const u64* keys, u64* sorted) {
  constexpr int kEach = ceil_div(kLength, kThreads), kDrawn = kWarps * kWanted;
  const int thread = thread_id(), lane = thread % 32;
  u64 own[kEach], drawn = kLastKey;
  MPK_UNROLL for (int at = 0; at < kEach; ++at) {
    own[at] = at * kThreads + thread < kLength ? keys[at * kThreads + thread] : kLastKey;
  }
  sort_registers(own);
  MPK_ROLLED for (int turn = 0; turn < kWanted; ++turn) {
    const u64 smallest = ~across_lanes<32, Max>(~own[0]);
    const bool is_own = own[0] == smallest;
    drawn = lane == turn ? smallest : drawn;
    MPK_UNROLL for (int at = 0; at + 1 < kEach; ++at) own[at] = is_own ? own[at + 1] : own[at];
    own[kEach - 1] = is_own ? kLastKey : own[kEach - 1];
  }
  u64* const candidates = sorted + kWanted;
  if (lane < kWanted) candidates[thread / 32 * kWanted + lane] = drawn;
  if (thread < kWanted) sorted[thread] = kLastKey;  // padding has only one rank among it
  w.sync();
  // A team of neighbouring threads counts for each candidate. Spare threads take part in the shuffles.
  constexpr int kTeam = 4 * kDrawn <= kThreads ? 4 : 2;
  static_assert(kDrawn % kTeam == 0 && kDrawn * kTeam <= kThreads && kWanted + kDrawn <= kLength);
  const int member = thread % kTeam;
  const u64 key = candidates[min(thread / kTeam, kDrawn - 1)];
  int rank = 0;
  MPK_UNROLL for (int at = 0; at < kDrawn; at += kTeam) rank += candidates[at + member] < key;
  rank = across_lanes<kTeam, Add>(rank);
  if (member == 0 && thread < kDrawn * kTeam && rank < kWanted) sorted[rank] = key;
}

// Leaves the kWanted smallest keys at the start of `sorted`, and junk elsewhere. A barrier must follow.
template <int kLength, int kWanted>
MPK_INLINE void sort(Worker& w, Local<u64> keys, Local<u64> sorted) {
  if constexpr (kWanted <= 16 && kLength >= kThreads) {
    select_smallest<kLength, kWanted>(w, keys.data, sorted.data);
  } else {
    MergeSort<kLength, kWanted, kThreads>::run(keys.data, sorted.data, [&](auto share) {
      share(int(thread_id()));
      w.sync();
    });
  }
}

}  // namespace mpk
