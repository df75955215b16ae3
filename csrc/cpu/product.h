// A few rows times a weight, in either layout, read straight from memory.
#pragma once

#include "cpu/simd.h"

namespace mpk {

template <class S>
struct Product {
  using X = typename S::X;
  using Vectors = Simd<typename S::Weight>;
  using Floats = typename Vectors::Floats;
  static constexpr int kChunk = S::kChunk;

  static void pad(Local<X>) {}

  template <class Routine>
  static void multiply(Worker& w, Slots slots, int task, int round, Local<X> narrow_x, Local<float> sums) {
    float x[S::kRows][S::kDepth];
    for (int row = 0; row < S::kRows; ++row) {
      for (int k = 0; k < S::kDepth; ++k) x[row][k] = widen(narrow_x.data[row * S::kXPitch + k]);
    }
    const auto address = Routine::weights(w, slots, task);
#pragma GCC unroll 4
    for (int branch = 0; branch < S::kBranches; ++branch) {
      const auto weights = [&](int n, int k) __attribute__((always_inline)) {
        return Vectors::decoded(address(w, round, branch, n, k), [](auto raw) { return Routine::decode(raw); });
      };
      if constexpr (S::kIsKMajor) {
        along_k(x, weights, sums.data + branch * S::kPaddedWidth);
      } else {
        along_n(x, weights, sums.data + branch * S::kPaddedWidth);
      }
    }
  }

 private:
  // Several columns at once give independent chains of additions, and as many streams from memory.
  template <class Weights>
  static MPK_INLINE void along_k(const float (&x)[S::kRows][S::kDepth], Weights weights, float* sums) {
    constexpr int kTogether = S::kRows == 1 ? 8 : S::kRows <= 3 ? 4 : 1;
    constexpr int kApart = ceil_div(S::kWidth, kTogether);
    for (int first = 0; first < kApart; ++first) {
      const auto column = [&](int at) { return op_min(first + at * kApart, S::kWidth - 1); };
      Floats totals[kTogether][S::kRows] = {};
      for (int k = 0; k < S::kDepth; k += kChunk) {
#pragma GCC unroll 8
        for (int at = 0; at < kTogether; ++at) {
          const Floats chunk = weights(column(at), k);
#pragma GCC unroll 16
          for (int row = 0; row < S::kRows; ++row) totals[at][row] += chunk * Vectors::of(x[row] + k);
        }
      }
      for (int at = 0; at < kTogether; ++at) {
        for (int row = 0; row < S::kRows; ++row) sums[row * S::kColumns + column(at)] = Vectors::sum(totals[at][row]);
      }
    }
  }

  template <class Weights>
  static MPK_INLINE void along_n(const float (&x)[S::kRows][S::kDepth], Weights weights, float* sums) {
    constexpr int kTogether = S::kDepth % 8 == 0 ? 8 : 1, kApart = S::kDepth / kTogether;
    for (int row = 0; row < S::kRows; ++row) memset(sums + row * S::kColumns, 0, S::kWidth * sizeof(float));
    for (int first = 0; first < kApart; ++first) {
      for (int n = 0; n < S::kWidth; n += kChunk) {
        Floats chunks[kTogether];
#pragma GCC unroll 8
        for (int at = 0; at < kTogether; ++at) chunks[at] = weights(n, first + at * kApart);
        for (int row = 0; row < S::kRows; ++row) {
          Floats total = chunks[0] * x[row][first];
#pragma GCC unroll 8
          for (int at = 1; at < kTogether; ++at) total += chunks[at] * x[row][first + at * kApart];
          total += Vectors::of(sums + row * S::kColumns + n);
          memcpy(sums + row * S::kColumns + n, &total, sizeof total);
        }
      }
    }
  }
};

}  // namespace mpk
