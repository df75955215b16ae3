// One thread's shares of a merge sort, which both back ends run.
#pragma once

#include "indexing.h"

namespace mpk {

constexpr u64 kLastKey = ~u64(0);

template <int kSize>
MPK_INLINE void sort_registers(u64 (&keys)[kSize]) {
  MPK_UNROLL for (int turn = 0; turn < kSize; ++turn) {
    MPK_UNROLL for (int at = turn % 2; at + 1 < kSize; at += 2) {
      const u64 a = keys[at], b = keys[at + 1];
      keys[at] = op_min(a, b), keys[at + 1] = op_max(a, b);
    }
  }
}

// Each of kShares threads sorts kEach keys. Each round then merges pairs of runs from one buffer into the
// other, as far as their first kWanted keys, and a thread writes the same kEach places.
template <int kLength, int kWanted, int kShares>
struct MergeSort {
  static constexpr int kEach = ceil_div(kLength, kShares) | 1;  // odd, so that lanes meet in no bank

  // `each(share)` calls `share(thread)` for every thread, and then waits for them all.
  template <class Each>
  static MPK_INLINE void run(u64* keys, u64* sorted, Each each) {
    constexpr int kRounds = rounds();
    u64 *from = kRounds % 2 ? keys : sorted, *to = kRounds % 2 ? sorted : keys;
    each([&](int thread) { sort_own(thread * kEach, keys, from); });
    MPK_ROLLED for (int round = 0; round < kRounds; ++round) {
      each([&](int thread) { merge(thread, round, from, to); });
      u64* const filled = to;
      to = from, from = filled;
    }
  }

 private:
  static MPK_INLINE constexpr int rounds() {
    int count = 0;
    while ((kEach << count) < kLength) ++count;
    return count;
  }

  static MPK_INLINE void sort_own(int first, const u64* from, u64* to) {
    u64 own[kEach];
    MPK_UNROLL for (int at = 0; at < kEach; ++at) own[at] =
        first + at < kLength ? from[first + at] : kLastKey;
    sort_registers(own);
    MPK_UNROLL for (int at = 0; at < kEach; ++at) {
      if (first + at < kLength) to[first + at] = own[at];
    }
  }

  static MPK_INLINE void merge(int thread, int round, const u64* from, u64* to) {
    const int width = kEach << round, kept = op_min(width, kWanted);
    const int first = thread * kEach, before = (thread & ((2 << round) - 1)) * kEach;
    if (first >= kLength || before >= kWanted) return;
    // The two runs are [0, left_end) and [width, right_end) of `pair`.
    const u64* pair = from + (first - before);
    const int room = kLength - (first - before);
    const int left_end = op_min(kept, room), right_end = op_max(width, op_min(width + kept, room));
    // How many of the keys before this thread's come from the left run.
    int left = op_max(0, before - (right_end - width));
    MPK_ROLLED for (int most = op_min(before, left_end); left < most;) {
      const int middle = (left + most) >> 1;
      const bool is_taken = pair[middle] <= pair[width + before - 1 - middle];
      left = is_taken ? middle + 1 : left, most = is_taken ? most : middle;
    }
    int right = width + before - left;
    u64 a = left < left_end ? pair[left] : kLastKey, b = right < right_end ? pair[right] : kLastKey;
    MPK_UNROLL for (int at = 0; at < kEach; ++at) {
      const bool is_left = a <= b;
      if (first + at < kLength) to[first + at] = is_left ? a : b;
      left += is_left, right += !is_left;
      const int place = is_left ? left : right;
      const u64 next = place < (is_left ? left_end : right_end) ? pair[place] : kLastKey;
      a = is_left ? next : a, b = is_left ? b : next;
    }
  }
};

}  // namespace mpk
