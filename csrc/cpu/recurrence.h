// Copies a task's part of a state to its locals.
#pragma once

#include "recurrence_shape.h"

namespace mpk {

template <class S>
struct Recurrence : S {
  template <class Routine>
  static void hold(Worker& w, Addresses addresses, int task, Local<typename S::State> held) {
    const auto state = Routine::state(w, addresses, task);
    for (int chunk = 0; chunk < S::kChunks; ++chunk)
      memcpy(S::place(held, chunk), state(w, chunk), kChunkBytes);
  }
};

}  // namespace mpk
