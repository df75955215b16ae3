// Brings a task's part of a state through the ring, so that it travels before the task's inputs are known.
#pragma once

#include "cuda/ring.h"
#include "recurrence_shape.h"

namespace mpk {

template <class S>
struct Recurrence : S {
  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    const auto state = Routine::state(w, addresses, task);
    MPK_ROLLED for (int first = 0; first < S::kChunks; first += S::kTileChunks) {
      ring::produce(w, [&](char* tile) {
        for_own_chunks<kLoaders>(first, thread_id() - kThreads, [&](int at) {
          ptx::copy_async(ptx::shared_address(tile + at * kChunkBytes), state(w, first + at), true);
        });
      });
    }
  }

  template <class Routine>
  static MPK_INLINE void hold(Worker& w, Addresses, int, Local<typename S::State> held) {
    MPK_ROLLED for (int first = 0; first < S::kChunks; first += S::kTileChunks) {
      ring::consume(w, [&](char* tile) {
        for_own_chunks<kThreads>(first, thread_id(), [&](int at) {
          store_plain(S::place(held, first + at), load_plain<Pack<u32, 4>>(tile + at * kChunkBytes));
        });
      });
    }
    w.sync();
  }

 private:
  template <int kTeam, class Use>
  static MPK_INLINE void for_own_chunks(int first, u32 thread, Use use) {
    constexpr bool kIsEven = S::kChunks % S::kTileChunks == 0 && S::kTileChunks % kTeam == 0;
    MPK_UNROLL for (int step = 0; step < S::kTileChunks; step += kTeam) {
      const int at = step + thread;
      if (kIsEven || (at < S::kTileChunks && first + at < S::kChunks)) use(at);
    }
  }
};

}  // namespace mpk
