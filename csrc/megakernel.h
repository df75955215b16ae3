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
#include "cuda/calls.h"
#include "cuda/loop.h"
#include "cuda/sort.h"
#else
#include "cpu/loop.h"
#include "cpu/sort.h"
#endif

// A source is compiled whole, or once for each MPK_UNIT: 0 for the entry point and the routines inlined in
// it, and 1 to kUnits for those that it calls.
#ifdef MPK_UNIT
#define MPK_IS_IN_UNIT(unit) (MPK_UNIT == unit)
#else
#define MPK_IS_IN_UNIT(unit) 1
#endif

// Follows a routine that is called.
#if !defined(__CUDACC__)
#define MPK_CALLED(Routine)
#elif MPK_IS_IN_UNIT(0)
#define MPK_CALLED(Routine) \
  template <>               \
  constexpr bool kIsCalled<Routine> = true;
#else
#define MPK_CALLED(Routine)                                                                              \
  template __device__ WorkerState call_task<Routine, false>(const Launch&, WorkerState, Addresses, int); \
  template __device__ WorkerState call_task<Routine, true>(const Launch&, WorkerState, Addresses, int);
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
