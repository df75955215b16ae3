// Sorts a task's keys in shared memory, on a block's compute threads.
#pragma once

#include "cuda/loop.h"
#include "merge_sort.h"

namespace mpk {

// Each warp draws its kWanted smallest keys from registers, one at a time. Those are then ranked by counting.
template <int kLength, int kWanted>
MPK_INLINE void select_smallest(Worker& w, u64* keys, u64* sorted) {
  constexpr int kEach = ceil_div(kLength, kThreads), kDrawn = kWarps * kWanted;
  const int thread = thread_id(), lane = thread % 32;
  u64 own[kEach], drawn = kLastKey;
  MPK_UNROLL for (int at = 0; at < kEach; ++at) {
    own[at] = at * kThreads + thread < kLength ? keys[at * kThreads + thread] : kLastKey;
  }
  sort_registers(own);
  MPK_UNROLL for (int turn = 0; turn < kWanted; ++turn) {
    const u64 smallest = ~across_lanes<32, Max>(~own[0]);
    const bool is_own = own[0] == smallest;
    drawn = lane == turn ? smallest : drawn;
    MPK_UNROLL for (int at = 0; at + 1 < kEach; ++at) own[at] = is_own ? own[at + 1] : own[at];
    own[kEach - 1] = is_own ? kLastKey : own[kEach - 1];
  }
  // Over the keys that this very thread has read.
  if (lane < kWanted) keys[thread] = drawn;
  if (thread < kWanted) sorted[thread] = kLastKey;  // padding has only one rank among it
  w.sync();
  if (thread >= kDrawn) return;
  const u64 key = keys[thread / kWanted * 32 + thread % kWanted];
  int rank = 0;
  MPK_UNROLL for (int at = 0; at < kDrawn; ++at) rank += keys[at / kWanted * 32 + at % kWanted] < key;
  if (rank < kWanted) sorted[rank] = key;
}

// Leaves the kWanted smallest keys at the start of `sorted`, and junk in `keys`. A barrier must follow.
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
