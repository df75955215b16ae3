// The loops of generated code, on one thread.
#pragma once

#include "cpu/worker.h"

namespace mpk {

template <int kRows, int kSteps, int kTeam, int kUnroll, int kFirstThread, bool kIsAcross = false>
struct Loop {
  int row = 0;

  template <class Body>
  MPK_INLINE void rows(Body body) {
    for (row = 0; row < kRows; ++row) body(row);
  }

  template <class Body>
  MPK_INLINE void batches(Body body) const {
    body();
  }

  template <class Body>
  MPK_INLINE void steps(Body body) const {
    for (int step = 0; step < kSteps; ++step) body(step, 0);
  }

  template <class Combiner, int kSize, int kFirst, class T, int kCount>
  MPK_INLINE void fold(T (&totals)[kCount], Local<T> parts) const {
    for (int lane = 0; lane < kCount; ++lane) parts.data[kFirst + row * kCount + lane] = totals[lane];
  }
};

template <int kParts, int kSize, class T>
MPK_INLINE void clear(Local<T> table, T identity) {
  for (int at = 0; at < kSize; ++at) table.data[at] = identity;
}

template <class Combiner, int kParts, int kSize, int kSteps, class T>
MPK_INLINE void join(Local<T> table, int, bool lands, int at, T value) {
  if (lands) table.data[at] = Combiner::apply(table.data[at], value);
}

// Nothing is gained by loading early here.
template <int kLanes, bool kIsGuarded, class ArrayT, class IndexOf>
struct Fetch {
  ArrayT array;
  IndexOf index_of;

  MPK_INLINE auto get(Worker& w, int row, int step, int) const {
    const auto index = index_of(row, step, 0);
    if constexpr (kIsGuarded) {
      if (is_skipped(index)) return pack_for<kLanes>(array);
    }
    return load<kLanes>(w, array, index);
  }
};

template <int kLanes, bool kIsGuarded = false, class LoopT, class ArrayT, class IndexOf>
MPK_INLINE Fetch<kLanes, kIsGuarded, ArrayT, IndexOf> fetch(const LoopT&, ArrayT array, IndexOf index_of) {
  return {array, index_of};
}

template <class... Fetches>
MPK_INLINE void receive(Worker&, Fetches&...) {}

}  // namespace mpk
