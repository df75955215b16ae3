// Rows times a losslessly packed weight, which is decoded a block at a time.
#pragma once

#include "cpu/worker.h"
#include "lossless.h"
#include "product_shape.h"

namespace mpk {

template <class S, class Routine>
struct LosslessProduct {
  static constexpr int kSide = lossless::kSide;
  using Bits = u16[kSide][kSide];

  // `x(row, k)` is the small operand, and the rows of `sums` lie `pitch` apart.
  template <class Rows, class Scales>
  static void multiply(Worker& w, Addresses addresses, int task, int round, Rows x, Scales scales,
                       float* sums, int pitch) {
    const auto words = Routine::weights(w, addresses, task);
    const auto escapes = Routine::escapes(w, addresses, task);
    const auto row_scales = Routine::row_scales(w, addresses, task);
    const auto column_scales = Routine::column_scales(w, addresses, task);
    const auto spilled = Routine::spilled(w, addresses, task);
    for (int branch = 0; branch < S::kBranches; ++branch) {
      for (int n = 0; n < S::kWidth / kSide; ++n) {
        const int first = branch * S::kPaddedWidth + n * kSide;
        // By row of x, and by the matrix's column within a block: k if it is k-major, else n.
        float totals[S::kRows][S::kIsKMajor ? kSide : 1][kSide] = {};
        for (int k = 0; k < S::kDepth / kSide; ++k) {
          const auto at = [&](auto address) { return address(w, round, branch, n, k); };
          Bits bits;
          if (lossless::is_spilled(*at(escapes))) {
            memcpy(bits, spilled(w, round, branch, lossless::slot_of(*at(escapes))), sizeof bits);
          } else {
            decode(bits, at(words), *at(escapes), at(row_scales), at(column_scales));
          }
          float weights[kSide][kSide];
          for (int r = 0; r < kSide; ++r) {
            for (int c = 0; c < kSide; ++c) {
              const auto scale = S::scale(scales, round, first + (S::kIsKMajor ? r : c), k * kSide);
              weights[r][c] = S::scaled(Routine::decode(widen(bf16{bits[r][c]}), 0), scale);
            }
          }
          for (int row = 0; row < S::kRows; ++row) {
            float own[kSide];
            for (int inside = 0; inside < kSide; ++inside) own[inside] = x(row, k * kSide + inside);
            for (int r = 0; r < kSide; ++r) {
              for (int c = 0; c < kSide; ++c)
                totals[row][S::kIsKMajor ? r : 0][c] += weights[r][c] * own[S::kIsKMajor ? c : r];
            }
          }
        }
        for (int row = 0; row < S::kRows; ++row) {
          for (int column = 0; column < kSide; ++column) {
            float sum = S::kIsKMajor ? 0 : totals[row][0][column];
            for (int c = 0; S::kIsKMajor && c < kSide; ++c) sum += totals[row][S::kIsKMajor ? column : 0][c];
            sums[row * pitch + first + column] = sum;
          }
        }
      }
    }
  }

 private:
  static MPK_INLINE void decode(Bits& bits, const u16* words, u32 escapes, const u16* row_scales,
                                const u16* column_scales) {
    constexpr int kPlane = lossless::kPlaneWords;
    u16 quadrants[4][kPlane];
#pragma GCC unroll 4
    for (int number = 0; number < 4; ++number) {
      for (int at = 0; at < kPlane; ++at)
        quadrants[number][at] =
            lossless::quadrant(number, words[at], words[kPlane + at], words[2 * kPlane + at]);
    }
    for (int r = 0; r < kSide; ++r) {
      u16 row[kSide];
      for (int half = 0; half < 2; ++half)
        memcpy(row + half * 8, quadrants[r / 8 + half * 2] + r % 8 * 8, 16);
      for (int c = 0; c < kSide; ++c) bits[r][c] = lossless::scaled(row[c], row_scales[r], column_scales[c]);
    }
    for (; escapes; escapes >>= 16) {
      const u32 place = lossless::place_of(escapes);
      bits[place / kSide][place % kSide] ^= lossless::flip_of(escapes);
    }
  }
};

}  // namespace mpk
