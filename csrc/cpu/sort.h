// Sorts a task's keys, by the shares that a GPU's threads would take.
#pragma once

#include "cpu/worker.h"
#include "merge_sort.h"

namespace mpk {

template <int kLength, int kWanted>
MPK_INLINE void sort(Worker&, Local<u64> keys, Local<u64> sorted) {
  constexpr int kShares = 256;
  MergeSort<kLength, kWanted, kShares>::run(keys.data, sorted.data, [](auto share) {
    MPK_ROLLED for (int thread = 0; thread < kShares; ++thread) share(thread);
  });
}

}  // namespace mpk
