// A recurrence's parameters, and what follows from them on any back end.
#pragma once

#include "streams.h"

namespace mpk {

// A task holds kChunks of its state in shared memory, as rows that each end in a chunk of padding.
template <class P>
struct RecurrenceShape {
  using State = typename P::State;
  static constexpr int kChunks = P::kChunks, kTileChunks = P::kTileChunks;

  static MPK_INLINE char* place(Local<State> held, int chunk) {
    return held.address(0) + (chunk + quotient<P::kRowChunks>(chunk)) * kChunkBytes;
  }
};

}  // namespace mpk
