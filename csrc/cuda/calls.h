// Runs a routine's task, inline or by a call. Called routines can be compiled apart, and at the same time.
#pragma once

#include "cuda/worker.h"

namespace mpk {

template <class Routine, bool kIsLoader>
MPK_INLINE void run_task(Worker& w, Addresses addresses, int task) {
  if constexpr (kIsLoader) {
    Routine::Primitive::template stream<Routine>(w, addresses, task);
  } else {
    Routine::run(w, addresses, task);
  }
}

template <class Routine>
constexpr bool kIsCalled = false;

// The worker comes and goes by value, which keeps it in registers.
template <class Routine, bool kIsLoader>
__device__ __noinline__ WorkerState call_task(const Launch&, WorkerState, Addresses, int task);

#if !defined(MPK_UNIT) || MPK_UNIT > 0
template <class Routine, bool kIsLoader>
__device__ __noinline__ WorkerState call_task(const Launch& launch, WorkerState state, Addresses addresses,
                                              int task) {
  Worker w{state, launch};
  run_task<Routine, kIsLoader>(w, addresses, task);
  return w;
}
#endif

}  // namespace mpk
