// A few rows times a streamed weight, in either layout.
//
// Warps take turns at blocks along k, and each leaves its own part of every sum. On tensor cores x is
// the 16-row operand and the weight the 8-column one, so that tiles may be narrow.
#pragma once

#include "cuda/codes.h"
#include "cuda/ring.h"

namespace mpk {

template <class S>
struct Product {
  using Weight = typename S::Weight;
  using X = typename S::X;
  static constexpr bool kUsesMma = !kSame<X, float>;
  static constexpr int kBlock = S::kBlock, kBlocks = (S::kDepth + kBlock - 1) / kBlock;
  static constexpr int kTileBlocks = S::kTileDepth / kBlock;
  // Matrices are loaded in halves of words, and a half holds this many weights along k and along n.
  static constexpr int kPerHalf = kUsesMma ? 2 / sizeof(Weight) : 1;
  static constexpr int kAlongK = kUsesMma ? S::kPackedK * (S::kIsKMajor ? kPerHalf : 1) : 1;
  static constexpr int kAlongN = kUsesMma ? S::kPackedN * (S::kIsKMajor ? 1 : kPerHalf) : 1;
  // A group is eight columns, kAlongN apart.
  static constexpr int kBranchGroups = S::kPaddedWidth / 8, kGroups = S::kBranches * kBranchGroups;
  // Two chains of dependent products hide their latency where there are few groups.
  static constexpr int kChains = kUsesMma && kGroups <= 2 && S::kScaleSpan == 0 ? 2 : 1;
  static constexpr int kHeld = kUsesMma ? 4 : S::kRows;
  static constexpr int kStoredDepth = S::kTileDepth / S::kPackedK, kStoredWidth = S::kPaddedWidth / S::kPackedN;
  using Branch = Tile<Weight, S::kIsKMajor ? kStoredWidth : kStoredDepth, S::kIsKMajor ? kStoredDepth : kStoredWidth>;
  using Sums = float[kGroups][kChains][kHeld];

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Slots slots, int task) {
    constexpr int kDepth = S::kDepth / S::kPackedK, kWidth = S::kWidth / S::kPackedN;
    const auto address = Routine::weights(w, slots, task);
    MPK_ROLLED for (int round = 0; round < Routine::rounds(w, slots, task); ++round) {
      MPK_ROLLED for (int k = 0; k < kDepth; k += kStoredDepth) {
        const int depth = kDepth % kStoredDepth == 0 ? kStoredDepth : kDepth - k;
        ring::produce(w, [&](char* tile) {
          MPK_UNROLL for (int branch = 0; branch < S::kBranches; ++branch) {
            const Branch part{tile + branch * Branch::kBytes};
            if constexpr (S::kIsKMajor) {
              part.fill(kWidth, depth, [&](int n, int at) { return address(w, round, branch, n, k + at); });
            } else {
              part.fill(depth, kWidth, [&](int at, int n) { return address(w, round, branch, n, k + at); });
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
        for (int k = S::kDepth + lane_id(); k < kBlocks * kBlock; k += 32) x.data[row * S::kXPitch + k] = X{};
      }
    }
  }

  template <class Routine, class Scales>
  static MPK_INLINE void multiply(Worker& w, Slots, int, int round, Local<X> x, Scales scales, Local<float> parts) {
    constexpr bool kIsEven = kTileBlocks % kWarps == 0 && kBlocks % kTileBlocks == 0;
    Sums sums = {};
    MPK_ROLLED for (int first = 0; first < kBlocks; first += kTileBlocks) {
      ring::consume(w, [&](char* tile) {
        MPK_UNROLL for (int turn = 0; turn < kTileBlocks; turn += kWarps) {
          const int block = turn + u32(warp_id() - (kTileBlocks % kWarps == 0 ? 0 : first)) % kWarps;
          if (!kIsEven && (block >= kTileBlocks || first + block >= kBlocks)) break;
          const int k = (first + block) * kBlock;
          const auto scale = [&](int column, int at) { return S::scale(scales, round, column, k + at); };
          if constexpr (kUsesMma) {
            multiply_on_tensor_cores(sums, x.data + k, tile, block * kBlock, scale);
          } else {
            multiply_in_float<Routine>(sums, x.data + k, tile, block * kBlock, scale);
          }
        }
      });
    }
    if (round > 0) w.sync();  // the last round's epilogue reads the same parts
    leave(sums, parts.data + warp_id() * S::kRows * S::kColumns);
    w.sync();
  }

 private:
  static constexpr int kFragments = 4 * kAlongK;  // of eight along k, in a block

  static MPK_INLINE Branch branch_of(char* tile, int group) { return {tile + group / kBranchGroups * Branch::kBytes}; }
  static MPK_INLINE int column_of(int group, int at) { return (group / kAlongN * 8 + at) * kAlongN + group % kAlongN; }

  static MPK_INLINE void load_rows(u32 (&to)[kFragments], const X* x, int first_row) {
    const int lane = lane_id();
    if constexpr (kAlongK == 1) {
      ptx::load_matrices<false>(to, x + min(first_row + lane % 8, S::kRows - 1) * S::kXPitch + lane / 8 * 8);
    } else {
      const X* row = x + min(first_row + lane / 4, S::kRows - 1) * S::kXPitch + lane % 4 * 2 * kAlongK;
      MPK_UNROLL for (int at = 0; at < kFragments; at += kAlongK) load_matching<kAlongK>(to + at, row + at * 8);
    }
  }

  template <class Scale>
  static MPK_INLINE void multiply_on_tensor_cores(Sums& sums, const X* x, char* tile, int k, Scale scale) {
    // How many fragments share a scale, wherever the block lies.
    constexpr int kRun = S::kScaleSpan % kBlock == 0 ? kFragments : S::kScaleSpan % 64 == 0 ? 8 : 4;
    const int lane = lane_id();
    u32 top[kFragments], bottom[kFragments] = {}, words[4];
    load_rows(top, x, 0);
    if constexpr (S::kRows > 8) load_rows(bottom, x, 8);
    MPK_UNROLL for (int group = 0; group < kGroups; ++group) {
      const Branch part = branch_of(tile, group);
      const int unit = group % kBranchGroups / kAlongN, along_n = group % kAlongN;
      if (along_n == 0) {
        ptx::load_matrices<!S::kIsKMajor>(words, S::kIsKMajor
                                                     ? part.chunk(unit * 8 + lane % 8, k / (8 * kAlongK) + lane / 8)
                                                     : part.chunk(k / kAlongK + lane, unit));
      }
      const auto weights = [&](int at) {
        return decode_pair<typename S::WeightCode, X>(words[at / kAlongK], along_n * kAlongK + at % kAlongK);
      };
      MPK_UNROLL for (int first = 0; first < kFragments; first += kRun) {
        float run[4] = {};
        MPK_UNROLL for (int at = first; at < first + kRun; at += 2) {
          ptx::mma<X>(S::kScaleSpan ? run : sums[group][at / 2 % kChains], top[at], bottom[at], top[at + 1],
                      bottom[at + 1], weights(at), weights(at + 1));
        }
        MPK_UNROLL for (int at = 0; S::kScaleSpan && at < (S::kRows > 8 ? 4 : 2); ++at) {
          sums[group][0][at] += run[at] * scale(column_of(group, lane % 4 * 2 + at % 2), first * 8);
        }
      }
    }
  }

  // Four lanes share a column, and each takes two neighbouring k of every eight.
  template <class Routine, class Scale>
  static MPK_INLINE void multiply_in_float(Sums& sums, const float* x, char* tile, int first_k, Scale scale) {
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
        if constexpr (S::kPackedK == 2) {
          const auto both = (S::kIsKMajor ? part.template get<1>(n, k / 2) : part.template get<1>(k / 2, n))[0];
          even = Routine::decode(both, 0), odd = Routine::decode(both, 1);
        } else if constexpr (S::kIsKMajor) {
          const auto both = part.template get<2>(n, k);
          even = Routine::decode(both[0], 0), odd = Routine::decode(both[1], 0);
        } else {
          even = Routine::decode(part.template get<1>(k, n / S::kPackedN)[0], n % S::kPackedN);
          odd = Routine::decode(part.template get<1>(k + 1, n / S::kPackedN)[0], n % S::kPackedN);
        }
        const float factor = scale(group * 8 + lane_id() / 4, step / 32 * 32);
        even *= factor, odd *= factor;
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
          if (row >= S::kRows) continue;
          float* first = part + row * S::kColumns + column_of(group, lane % 4 * 2);
          if constexpr (kAlongN == 1) {
            *reinterpret_cast<float2*>(first) = pair;
          } else {
            first[0] = pair.x, first[kAlongN] = pair.y;
          }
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
