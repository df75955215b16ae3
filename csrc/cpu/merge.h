// Adds up the partial sums that tiled attention left, each scaled to its row's top score.
#pragma once

#include "cpu/worker.h"
#include "tiled_attention_shape.h"

namespace mpk {

template <class S>
struct Merge {
  template <class Routine>
  static int look_up(Worker&, Addresses, int) {
    return 0;
  }

  template <class Routine>
  static void merge(Worker& w, Addresses addresses, int task, int, Local<float> sums) {
    const auto [deal, crews] = Routine::tables(w, addresses, task);
    const auto seat_of = Routine::seats(w, addresses, task);
    const float* const stored = Routine::parts(w, addresses, task).data;
    constexpr int kTop = S::kValueSize;
    for (int row = 0; row < S::kRows; ++row) {
      const Seat seat = seat_of(w, row);
      const typename S::Parts parts(w, deal, crews, seat.unit, seat.head, seat.row);
      float top = minus_infinity(), *const to = sums.data + row * S::kPitch;
      for (int part = 0; part < parts.count; ++part) top = op_max(top, stored[parts[part] + kTop]);
      memset(to, 0, S::kPitch * sizeof(float));
      for (int part = 0; part < parts.count; ++part) {
        const float *const own = stored + parts[part], factor = rescale(own[kTop], top);
        for (int at = 0; at < S::kPitch; ++at) to[at] += own[at] * factor;
      }
      to[kTop] = top;
    }
  }
};

}  // namespace mpk
