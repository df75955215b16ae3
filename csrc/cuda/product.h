// A few rows times a streamed weight, in either layout.
//
// Warps take turns at blocks of 32 along k, and each leaves its own part of every sum. On tensor
// cores x is the 16-row operand and the weight the 8-column one, so that tiles may be narrow.
#pragma once

#include "cuda/ring.h"

namespace mpk {

template <class S>
struct Product {
  using Weight = typename S::Weight;
  using X = typename S::X;
  static constexpr bool kUsesMma = !kSame<X, float>;
  static constexpr int kBlock = 32, kBlocks = (S::kDepth + kBlock - 1) / kBlock;
  static constexpr int kTileBlocks = S::kTileDepth / kBlock;
  static constexpr int kBranchGroups = S::kPaddedWidth / 8, kGroups = S::kBranches * kBranchGroups;
  // Two chains of dependent products hide their latency where there are few groups.
  static constexpr int kChains = kUsesMma && kGroups <= 2 ? 2 : 1, kHeld = kUsesMma ? 4 : S::kRows;
  using Branch = Tile<Weight, S::kIsKMajor ? S::kPaddedWidth : S::kTileDepth,
                      S::kIsKMajor ? S::kTileDepth : S::kPaddedWidth>;
  using Sums = float[kGroups][kChains][kHeld];

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Slots slots, int task) {
    const auto address = Routine::weights(w, slots, task);
    MPK_ROLLED for (int round = 0; round < Routine::rounds(w, slots, task); ++round) {
      MPK_ROLLED for (int k = 0; k < S::kDepth; k += S::kTileDepth) {
        const int depth = S::kDepth % S::kTileDepth == 0 ? S::kTileDepth : S::kDepth - k;
        ring::produce(w, [&](char* tile) {
          MPK_UNROLL for (int branch = 0; branch < S::kBranches; ++branch) {
            const Branch part{tile + branch * Branch::kBytes};
            if constexpr (S::kIsKMajor) {
              part.fill(S::kWidth, depth, [&](int n, int at) { return address(w, round, branch, n, k + at); });
            } else {
              part.fill(depth, S::kWidth, [&](int at, int n) { return address(w, round, branch, n, k + at); });
            }
          }
        });
      }
    }
  }

  // Zeroes x between its depth and the end of its last block.
  static MPK_INLINE void pad(Local<X> x) {
    if constexpr (S::kDepth % kBlock != 0) {
      for (int row = warp_id(); row < S::kRows; row += kWarps) {
        if (S::kDepth + lane_id() < kBlocks * kBlock) x.data[row * S::kXPitch + S::kDepth + lane_id()] = X{};
      }
    }
  }

  template <class Routine>
  static MPK_INLINE void multiply(Worker& w, Slots, int, int round, Local<X> x, Local<float> parts) {
    constexpr bool kIsEven = kTileBlocks % kWarps == 0 && kBlocks % kTileBlocks == 0;
    Sums sums = {};
    MPK_ROLLED for (int first = 0; first < kBlocks; first += kTileBlocks) {
      ring::consume(w, [&](char* tile) {
        MPK_UNROLL for (int turn = 0; turn < kTileBlocks; turn += kWarps) {
          const int block = turn + u32(warp_id() - (kTileBlocks % kWarps == 0 ? 0 : first)) % kWarps;
          if (!kIsEven && (block >= kTileBlocks || first + block >= kBlocks)) break;
          if constexpr (kUsesMma) {
            multiply_on_tensor_cores(sums, x.data + (first + block) * kBlock, tile, block * kBlock);
          } else {
            multiply_in_float<Routine>(sums, x.data + (first + block) * kBlock, tile, block * kBlock);
          }
        }
      });
    }
    if (round > 0) w.sync();  // the last round's epilogue reads the same parts
    leave(sums, parts.data + warp_id() * S::kRows * S::kColumns);
    w.sync();
  }

 private:
  static MPK_INLINE Branch branch_of(char* tile, int group) { return {tile + group / kBranchGroups * Branch::kBytes}; }

  static MPK_INLINE void multiply_on_tensor_cores(Sums& sums, const X* x, char* tile, int k) {
    const int lane = lane_id();
    u32 top[4], bottom[4] = {};
    ptx::load_matrices<false>(top, x + min(lane % 8, S::kRows - 1) * S::kXPitch + lane / 8 * 8);
    if constexpr (S::kRows > 8) {
      ptx::load_matrices<false>(bottom, x + min(8 + lane % 8, S::kRows - 1) * S::kXPitch + lane / 8 * 8);
    }
    MPK_UNROLL for (int group = 0; group < kGroups; ++group) {
      const Branch part = branch_of(tile, group);
      const int n = group % kBranchGroups * 8;
      u32 weights[4];
      ptx::load_matrices<!S::kIsKMajor>(
          weights, S::kIsKMajor ? part.chunk(n + lane % 8, k / 8 + lane / 8) : part.chunk(k + lane, n / 8));
      ptx::mma<X>(sums[group][0], top[0], bottom[0], top[1], bottom[1], weights[0], weights[1]);
      ptx::mma<X>(sums[group][kChains - 1], top[2], bottom[2], top[3], bottom[3], weights[2], weights[3]);
    }
  }

  // Four lanes share a column, and each takes two neighbouring k of every eight.
  template <class Routine>
  static MPK_INLINE void multiply_in_float(Sums& sums, const float* x, char* tile, int first_k) {
    MPK_UNROLL for (int step = 0; step < kBlock; step += 8) {
      const int at = step + lane_id() % 4 * 2, k = first_k + at;
      float2 pairs[S::kRows];
      MPK_UNROLL for (int row = 0; row < S::kRows; ++row) {
        pairs[row] = *reinterpret_cast<const float2*>(x + row * S::kXPitch + at);
      }
      MPK_UNROLL for (int group = 0; group < kGroups; ++group) {
        const Branch part = branch_of(tile, group);
        const int n = group % kBranchGroups * 8 + lane_id() / 4;
        float even, odd;
        if constexpr (S::kIsKMajor) {
          const auto both = part.template get<2>(n, k);
          even = Routine::decode(both[0]), odd = Routine::decode(both[1]);
        } else {
          even = Routine::decode(part.template get<1>(k, n)[0]);
          odd = Routine::decode(part.template get<1>(k + 1, n)[0]);
        }
        MPK_UNROLL for (int row = 0; row < S::kRows; ++row) {
          sums[group][0][row] = fmaf(odd, pairs[row].y, fmaf(even, pairs[row].x, sums[group][0][row]));
        }
      }
    }
  }

  static MPK_INLINE void leave(Sums& sums, float* part) {
    const int lane = lane_id();
    MPK_UNROLL for (int group = 0; group < kGroups; ++group) {
      float(&own)[kHeld] = sums[group][0];
      if constexpr (kUsesMma) {
        MPK_UNROLL for (int half = 0; half * 8 < S::kRows; ++half) {
          float2 pair{own[2 * half], own[2 * half + 1]};
          if constexpr (kChains == 2) pair.x += sums[group][1][2 * half], pair.y += sums[group][1][2 * half + 1];
          const int row = half * 8 + lane / 4;
          if (row < S::kRows) *reinterpret_cast<float2*>(part + row * S::kColumns + group * 8 + lane % 4 * 2) = pair;
        }
      } else {
        MPK_UNROLL for (int row = 0; row < S::kRows; ++row) {
          own[row] += ptx::shuffle_xor(own[row], 1);
          own[row] += ptx::shuffle_xor(own[row], 2);
          if (lane % 4 == 0) part[row * S::kColumns + group * 8 + lane / 4] = own[row];
        }
      }
    }
  }
};

}  // namespace mpk
