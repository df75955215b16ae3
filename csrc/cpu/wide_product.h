// A wide product. Only a GPU's plan has one, which a CPU runs to test it, so this is plain rather than fast.
#pragma once

#include "cpu/lossless_product.h"
#include "cpu/worker.h"
#include "product_shape.h"

namespace mpk {

template <class S>
struct WideProduct {
  template <class Routine>
  static void begin(Worker&, Addresses, int, Local<float>) {}

  template <class Routine, class Scales>
  static void multiply(Worker& w, Addresses addresses, int task, int round, Scales scales,
                       Local<float> sums) {
    const auto x = Routine::operand(w, addresses, task);
    if constexpr (S::kIsLossless) {
      const auto rows = [&](int row, int k) { return widen(*x(w, row, k)); };
      LosslessProduct<S, Routine>::multiply(w, addresses, task, round, rows, scales, sums.data, S::kSumPitch);
    } else {
      multiply_elements<Routine>(w, addresses, task, round, x, scales, sums);
    }
  }

 private:
  template <class Routine, class Address, class Scales>
  static void multiply_elements(Worker& w, Addresses addresses, int task, int round, Address x, Scales scales,
                                Local<float> sums) {
    const auto address = Routine::weights(w, addresses, task);
    memset(sums.data, 0, S::kRows * S::kSumPitch * sizeof(float));
    for (int k = 0; k < S::kDepth; ++k) {
      float weights[S::kColumns] = {};
      for (int branch = 0; branch < S::kBranches; ++branch) {
        for (int n = 0; n < S::kWidth; ++n) {
          const int column = branch * S::kPaddedWidth + n, part = k % S::kPackedK + n % S::kPackedN;
          const auto stored = *address(w, round, branch, n / S::kPackedN, k / S::kPackedK);
          weights[column] =
              S::scaled(Routine::decode(widen(stored), part), S::scale(scales, round, column, k));
        }
      }
      for (int row = 0; row < S::kRows; ++row) {
        const float own = widen(*x(w, row, k));
        for (int column = 0; column < S::kColumns; ++column)
          sums.data[row * S::kSumPitch + column] += own * weights[column];
      }
    }
  }
};

template <class S>
using WarpgroupProduct = WideProduct<S>;

}  // namespace mpk
