// The loaders' side of a product: its weight's tiles, sent through the ring.
#pragma once

#include "cuda/lossless_tile.h"
#include "cuda/ring.h"
#include "product_shape.h"

namespace mpk {

template <class S>
struct ProductStream {
  // How many weights along k have one address. Depths below count those.
  static constexpr int kUnit = S::kIsLossless ? lossless::kSide : S::kPackedK;
  static constexpr int kStoredDepth = S::kTileDepth / kUnit, kStoredWidth = S::kPaddedWidth / S::kPackedN;
  using Branch = Tile<typename S::Weight, S::kIsKMajor ? kStoredWidth : kStoredDepth,
                      S::kIsKMajor ? kStoredDepth : kStoredWidth>;

  // Each round starts at `first_k`, where a tile starts, and wraps around.
  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task, int first_k = 0) {
    constexpr int kDepth = S::kDepth / kUnit;
    const auto fill = filler<Routine>(w, addresses, task);
    const int first = first_k / kUnit;
    MPK_ROLLED for (int round = 0; round < Routine::rounds(w, addresses, task); ++round) {
      MPK_ROLLED for (int sent = 0; sent < kDepth; sent += kStoredDepth) {
        const int k = first == 0 ? sent : sent + first - (sent + first >= kDepth ? kDepth : 0);
        const int depth = kDepth % kStoredDepth == 0 ? kStoredDepth : kDepth - k;
        ring::produce(w, [&](char* tile) {
          MPK_UNROLL for (int branch = 0; branch < S::kBranches; ++branch)
              fill(tile, round, branch, k, depth);
        });
      }
    }
  }

 private:
  static MPK_INLINE u64 policy() { return S::kSharesWeights ? ptx::evict_normally() : ptx::evict_first(); }

  // A function that starts to copy one branch's part of a tile.
  template <class Routine>
  static MPK_INLINE auto filler(Worker& w, Addresses addresses, int task) {
    const u32 loader = thread_id() - kThreads;
    const auto weights = Routine::weights(w, addresses, task);
    if constexpr (S::kIsLossless) {
      const auto escapes = Routine::escapes(w, addresses, task);
      const auto rows = Routine::row_scales(w, addresses, task);
      const auto columns = Routine::column_scales(w, addresses, task);
      return [=, &w](char* tile, int round, int branch, int k, int depth) {
        const auto own = [&](auto address) {
          return [&, address](int n, int at) { return address(w, round, branch, n, k + at); };
        };
        const LosslessTile<S> part{tile + branch * LosslessTile<S>::kBytes};
        if constexpr (S::kIsKMajor) {
          part.fill(loader, depth, own(weights), own(escapes), own(rows), own(columns), policy());
        } else {
          part.fill(loader, depth, own(weights), own(escapes), own(columns), own(rows), policy());
        }
      };
    } else {
      return [=, &w](char* tile, int round, int branch, int k, int depth) {
        constexpr int kWidth = S::kWidth / S::kPackedN;
        const auto address = [&](int n, int at) { return weights(w, round, branch, n, k + at); };
        const Branch part{tile + branch * Branch::kBytes};
        if constexpr (S::kIsKMajor) {
          part.fill(loader, kWidth, depth, address, policy());
        } else {
          part.fill(loader, depth, kWidth, [&](int at, int n) { return address(n, at); }, policy());
        }
      };
    }
  }
};

}  // namespace mpk
