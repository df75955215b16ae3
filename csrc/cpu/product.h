// A few rows times a weight, in either layout, read straight from memory.
#pragma once

#include "cpu/lossless_product.h"
#include "cpu/simd.h"
#include "cpu/wide_product.h"
#include "product_shape.h"

namespace mpk {

template <class S>
struct Product {
  using X = typename S::X;
  using Vectors = Simd<typename S::Weight>;
  using Floats = typename Vectors::Floats;
  // In stored elements. Each of a packed element's parts has a plane of x, or of the sums, to itself.
  static constexpr int kChunk = S::kChunk, kDepth = S::kDepth / S::kPackedK, kWidth = S::kWidth / S::kPackedN;
  static constexpr bool kScalesEach =
      S::kScaling != Scaling::kAfter || (S::kIsKMajor && S::kScaleSpan % (kChunk * S::kPackedK) != 0);
  using Rows = float[S::kRows][S::kPackedK][kDepth];

  static void pad(Local<X>) {}

  template <class Routine, class Scales>
  static void multiply(Worker& w, Addresses addresses, int task, int round, Local<X> narrow_x, Scales scales,
                       Local<float> sums) {
    Rows x;
    for (int row = 0; row < S::kRows; ++row) {
      for (int part = 0; part < S::kPackedK; ++part) {
        for (int k = 0; k < kDepth; ++k)
          x[row][part][k] = widen(narrow_x.data[row * S::kXPitch + k * S::kPackedK + part]);
      }
    }
    if constexpr (S::kIsLossless) {
      const auto rows = [&](int row, int k) { return x[row][0][k]; };
      LosslessProduct<S, Routine>::multiply(w, addresses, task, round, rows, scales, sums.data, S::kColumns);
    } else {
      multiply_chunks<Routine>(w, addresses, task, round, x, scales, sums);
    }
  }

 private:
  template <class Routine, class Scales>
  static MPK_INLINE void multiply_chunks(Worker& w, Addresses addresses, int task, int round, const Rows& x,
                                         Scales scales, Local<float> sums) {
    const auto address = Routine::weights(w, addresses, task);
#pragma GCC unroll 4
    for (int branch = 0; branch < S::kBranches; ++branch) {
      const auto stored_scale = [&](int n, int k) __attribute__((always_inline)) {
        return S::scale(scales, round, branch * S::kPaddedWidth + n, k * S::kPackedK);
      };
      const auto weights = [&](int n, int k, int part) __attribute__((always_inline)) {
        Floats chunk = Vectors::decoded(address(w, round, branch, n, k),
                                        [=](auto raw) { return Routine::decode(raw, part); });
        for (int lane = 0; kScalesEach && lane < kChunk; ++lane) {
          const int column = S::kIsKMajor ? n : (n + lane) * S::kPackedN + part % S::kPackedN;
          chunk[lane] = S::scaled(chunk[lane], stored_scale(column, S::kIsKMajor ? k + lane : k));
        }
        return chunk;
      };
      const auto scale = [&](int n, int k) __attribute__((always_inline)) {
        return kScalesEach ? typename S::Scale{1, 0} : stored_scale(n, k);
      };
      if constexpr (S::kIsKMajor) {
        along_k(x, weights, scale, sums.data + branch * S::kPaddedWidth);
      } else {
        along_n(x, weights, scale, sums.data + branch * S::kPaddedWidth);
      }
    }
  }

  // Several columns at once give independent chains of additions, and as many streams from memory.
  template <class Weights, class Scale>
  static MPK_INLINE void along_k(const Rows& x, Weights weights, Scale scale, float* sums) {
    constexpr int kTogether = S::kRows * kChunk <= 8 ? 8 : S::kRows * kChunk <= 24 ? 4 : 1;
    constexpr int kApart = ceil_div(kWidth, kTogether);
    for (int first = 0; first < kApart; ++first) {
      const auto column = [&](int at) { return op_min(first + at * kApart, kWidth - 1); };
      Floats totals[kTogether][S::kRows] = {};
      for (int k = 0; k < kDepth; k += kChunk) {
#pragma GCC unroll 16
        for (int both = 0; both < kTogether * S::kPackedK; ++both) {
          const int at = both / S::kPackedK, part = both % S::kPackedK;
          const Floats chunk = scale(column(at), k)(weights(column(at), k, part));
#pragma GCC unroll 16
          for (int row = 0; row < S::kRows; ++row) totals[at][row] += chunk * Vectors::of(x[row][part] + k);
        }
      }
      for (int at = 0; at < kTogether; ++at) {
        for (int row = 0; row < S::kRows; ++row)
          sums[row * S::kColumns + column(at)] = Vectors::sum(totals[at][row]);
      }
    }
  }

  // Takes several rows of the weight at once, all within one run that shares its scales.
  template <class Weights, class Scale>
  static MPK_INLINE void along_n(const Rows& x, Weights weights, Scale scale, float* sums) {
    constexpr int kRun = S::kScaleSpan ? S::kScaleSpan / S::kPackedK : kDepth;
    constexpr int kTogether = kRun % 8 == 0 ? 8 : 1, kApart = kRun / kTogether;
    for (int row = 0; row < S::kRows; ++row) memset(sums + row * S::kColumns, 0, S::kWidth * sizeof(float));
    for (int run = 0; run < kDepth; run += kRun) {
      float planes[S::kRows][S::kPackedN][kWidth] = {};
      for (int first = run; first < run + kApart; ++first) {
        for (int n = 0; n < kWidth; n += kChunk) {
#pragma GCC unroll 8
          for (int part = 0; part < S::WeightCode::kParts; ++part) {
            Floats chunks[kTogether];
#pragma GCC unroll 8
            for (int at = 0; at < kTogether; ++at) chunks[at] = weights(n, first + at * kApart, part);
            for (int row = 0; row < S::kRows; ++row) {
              const float* own = x[row][part % S::kPackedK] + first;
              float* plane = planes[row][part % S::kPackedN] + n;
              Floats total = chunks[0] * own[0];
#pragma GCC unroll 8
              for (int at = 1; at < kTogether; ++at) total += chunks[at] * own[at * kApart];
              total += Vectors::of(plane);
              memcpy(plane, &total, sizeof total);
            }
          }
        }
      }
      for (int row = 0; row < S::kRows; ++row) {
        float total = 0;
        for (int at = 0; S::kHasZeros && at < kRun * S::kPackedK; ++at)
          total += x[row][at / kRun][run + at % kRun];
        for (int n = 0; n < S::kWidth; ++n) {
          float& sum = sums[row * S::kColumns + n];
          sum = scale(n, run).add(sum, planes[row][n % S::kPackedN][n / S::kPackedN], total);
        }
      }
    }
  }
};

template <class Form>
using Grouped = Form;

// Nothing is gained by holding weights here.
template <class S>
struct HeldProduct : Product<S> {
  struct Weights {};

  static void hold(Worker&, Weights) {}

  template <class Routine, class... Arrays>
  static void multiply(Worker& w, Addresses addresses, int task, int round, Weights, Arrays... arrays) {
    Product<S>::template multiply<Routine>(w, addresses, task, round, arrays...);
  }
};

}  // namespace mpk
