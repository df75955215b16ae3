// All that generated routines call, but for the heavy operations' own headers.
// The generated source defines the plan's constants before this.
#pragma once

#include "indexing.h"
#include "launch.h"
#include "lossless.h"
#include "pack.h"
#include "scalar.h"
#include "streams.h"

#ifdef __CUDACC__
#include "cuda/loop.h"
#include "cuda/sort.h"
#else
#include "cpu/loop.h"
#include "cpu/sort.h"
#endif

namespace mpk {

template <class Array, class Index>
MPK_INLINE auto at(Worker& w, Array array, Index index) {
  return load<1>(w, array, index)[0];
}

template <class Array, class Index, class Value>
MPK_INLINE void put(Array array, Index index, Value value) {
  auto pack = pack_for<1>(array);
  pack.set(0, value);
  store(array, index, pack);
}

// The primitive of a stage that streams nothing.
struct Light {
  template <class Routine>
  static MPK_INLINE void stream(Worker&, Addresses, int) {}
};

}  // namespace mpk
