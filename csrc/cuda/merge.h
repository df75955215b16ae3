// Adds up the partial sums that tiled attention left, each scaled to its row's top score.
#pragma once

#include "cuda/memory.h"
#include "tiled_attention_shape.h"

namespace mpk {

template <class S>
struct Merge : Light {
  template <class Routine>
  static MPK_INLINE typename S::Parts look_up(Worker& w, Addresses addresses, int task) {
    const auto [deal, crews] = Routine::tables(w, addresses, task);
    const Seat seat = Routine::seats(w, addresses, task)(w, min(thread_id() / kTeam, S::kRows - 1u));
    return {w, deal, crews, seat.unit, seat.head, seat.row};
  }

  // A team of threads has a row, and each of them every kTeam-th vector of four.
  template <class Routine>
  static MPK_INLINE void merge(Worker& w, Addresses addresses, int task, typename S::Parts parts,
                               Local<float> sums) {
    const auto stored = Routine::parts(w, addresses, task);
    const int thread = thread_id(), row = thread / kTeam, first = thread % kTeam * 4;
    if (row < S::kRows) {
      float top = minus_infinity(), sum = 0, values[4 * kVectors] = {};
      MPK_ROLLED for (int done = 0; done < parts.count; done += kAtOnce) {
        // Past L1, which may still hold an earlier layer's.
        u32 totals[kAtOnce][2], own[kAtOnce][4 * kVectors];
        MPK_UNROLL for (int part = 0; part < kAtOnce; ++part) {
          // A load under a condition would keep its registers for the whole kernel.
          const int at = parts[min(done + part, parts.count - 1)];
          ptx::load_relaxed<8>(totals[part], stored.address(at + S::kValueSize));
          MPK_UNROLL for (int vector = 0; vector < kVectors; ++vector)
              ptx::load_relaxed<16>(own[part] + 4 * vector,
                                    stored.address(at + min(first + vector * 4 * kTeam, S::kValueSize - 4)));
        }
        MPK_UNROLL for (int part = 0; part < kAtOnce && done + part < parts.count; ++part) {
          const float its_top = bitcast<float>(totals[part][0]), highest = op_max(top, its_top);
          const float kept = rescale(top, highest), factor = rescale(its_top, highest);
          top = highest, sum = fmaf(bitcast<float>(totals[part][1]), factor, sum * kept);
          MPK_UNROLL for (int at = 0; at < 4 * kVectors; ++at) values[at] =
              fmaf(bitcast<float>(own[part][at]), factor, values[at] * kept);
        }
      }
      float* const to = sums.data + row * S::kPitch;
      MPK_UNROLL for (int at = 0; at < 4 * kVectors; ++at) {
        const int column = first + at / 4 * 4 * kTeam + at % 4;
        if (column < S::kValueSize) to[column] = values[at];
      }
      if (first == 0) to[S::kValueSize] = top, to[S::kValueSize + 1] = sum;
    }
    w.sync();
  }

 private:
  static constexpr int kVectors = ceil_div(S::kValueSize / 4, kThreads / S::kRows);
  static constexpr int kTeam = ceil_div(S::kValueSize / 4, kVectors), kAtOnce = ceil_div(12, kVectors);
};

}  // namespace mpk
