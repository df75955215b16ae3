// A few rows times a streamed weight, in either layout.
//
// Teams of warps take turns at tiles, and a team's warps at blocks along k. Each warp leaves its own part
// of every sum. On tensor cores the weight is the 16-row operand, and x the 8-column one:
//
//   weights [16 columns, 16 of k]  x  x [16 of k, 8 rows]  ->  sums [16 columns, 8 rows]
//
// A lane holds column `lane / 4` of each of two groups, for the rows `lane % 4 * 2` and the next.
#pragma once

#include "cuda/codes.h"
#include "cuda/ring.h"
#include "product_shape.h"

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
  // Tensor cores take two groups and eight rows at a time; two chains hide their latency if that is all.
  static constexpr int kPairs = (kGroups + 1) / 2, kRowBlocks = (S::kRows + 7) / 8;
  static constexpr int kChains = kPairs * kRowBlocks == 1 && S::kScaleSpan == 0 ? 2 : 1;
  static constexpr int kStoredDepth = S::kTileDepth / S::kPackedK,
                       kStoredWidth = S::kPaddedWidth / S::kPackedN;
  using Branch =
      Tile<Weight, S::kIsKMajor ? kStoredWidth : kStoredDepth, S::kIsKMajor ? kStoredDepth : kStoredWidth>;
  struct Sums {
    float of_pair[kPairs][kRowBlocks][kChains][4];  // on tensor cores
    float of_group[kGroups][S::kRows];              // in float
  };

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    const u32 loader = thread_id() - kThreads;
    constexpr int kDepth = S::kDepth / S::kPackedK, kWidth = S::kWidth / S::kPackedN;
    const auto address = Routine::weights(w, addresses, task);
    MPK_ROLLED for (int round = 0; round < Routine::rounds(w, addresses, task); ++round) {
      MPK_ROLLED for (int k = 0; k < kDepth; k += kStoredDepth) {
        const int depth = kDepth % kStoredDepth == 0 ? kStoredDepth : kDepth - k;
        ring::produce(w, [&](char* tile) {
          MPK_UNROLL for (int branch = 0; branch < S::kBranches; ++branch) {
            const Branch part{tile + branch * Branch::kBytes};
            if constexpr (S::kIsKMajor) {
              part.fill(loader, kWidth, depth,
                        [&](int n, int at) { return address(w, round, branch, n, k + at); });
            } else {
              part.fill(loader, depth, kWidth,
                        [&](int at, int n) { return address(w, round, branch, n, k + at); });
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
  static MPK_INLINE void multiply(Worker& w, Addresses, int, int round, Local<X> x, Scales scales,
                                  Local<float> parts) {
    constexpr int kTeams = S::kTeams, kTeamWarps = kWarps / kTeams;
    constexpr bool kIsEven = kTileBlocks % kTeamWarps == 0 && kBlocks % kTileBlocks == 0;
    const u32 thread = thread_id(), lane = thread % 32, warp = thread / 32;
    Sums sums = {};
    ring::consume_in_turns<kTeams>(w, kTiles, warp / kTeamWarps, [&](int number, char* tile) {
    // With many float sums, one block hides its own latency, and more would spill.
#pragma unroll(!kUsesMma && kGroups * S::kRows > 8 ? 1 : kTileBlocks)
      for (int turn = 0; turn < kTileBlocks; turn += kTeamWarps) {
        const int block = turn + warp % kTeamWarps, k = (number * kTileBlocks + block) * kBlock;
        if (!kIsEven && (block >= kTileBlocks || k >= S::kDepth)) break;
        const auto scale = [&](int group, int at) {
          return S::scale(scales, round, column_of(group, lane), k + at);
        };
        if constexpr (kUsesMma) {
          multiply_on_tensor_cores(sums, lane, x.data + k, tile, block * kBlock, scale);
        } else {
          multiply_in_float<Routine>(sums, lane, x.data + k, tile, block * kBlock, scale);
        }
      }
    });
    if (round > 0) w.sync();  // the last round's epilogue reads the same parts
    store_part(sums, lane, parts.data + warp * S::kRows * S::kColumns);
    w.sync();
  }

 private:
  static constexpr int kTiles = (kBlocks + kTileBlocks - 1) / kTileBlocks;
  static constexpr int kFragments = 4 * kAlongK;  // of eight along k, in a block

  static MPK_INLINE Branch branch_of(char* tile, int group) {
    return {tile + group / kBranchGroups * Branch::kBytes};
  }

  static MPK_INLINE int column_of(int group, u32 lane) {
    return (group / kAlongN * 8 + lane / 4) * kAlongN + group % kAlongN;
  }

  static MPK_INLINE void load_rows(u32 (&to)[kFragments], u32 lane, const X* x, int first_row) {
    if constexpr (kAlongK == 1) {
      const X* row = x + min(first_row + lane % 8, S::kRows - 1u) * S::kXPitch;
      ptx::load_matrices<false>(to, ptx::shared_address(row + lane / 8 * 8));
    } else {
      const X* row = x + min(first_row + lane / 4, S::kRows - 1u) * S::kXPitch + lane % 4 * 2 * kAlongK;
      MPK_UNROLL for (int at = 0; at < kFragments; at += kAlongK)
          load_matching<kAlongK>(to + at, row + at * 8);
    }
  }

  // A block of the kAlongN groups from this one on.
  static MPK_INLINE void load_weights(u32 (&to)[4], u32 lane, char* tile, int group, u32 k) {
    const int unit = group % kBranchGroups / kAlongN;
    constexpr int kChunk = Branch::kChunk;
    const u32 from = S::kIsKMajor ? Branch{tile}.from_row(unit * 8).address(
                                        lane % 8, (k / (8 * kAlongK) + lane / 8) * kChunk)
                                  : Branch{tile}.from_row(k / kAlongK).address(lane, 0, unit * kChunk);
    ptx::load_matrices<!S::kIsKMajor>(to, from + group / kBranchGroups * Branch::kBytes);
  }

  template <class Scale>
  static MPK_INLINE void multiply_on_tensor_cores(Sums& sums, u32 lane, const X* x, char* tile, u32 k,
                                                  Scale scale) {
    // How many fragments share a scale, wherever the block lies.
    constexpr int kRun = S::kScaleSpan % kBlock == 0 ? kFragments : S::kScaleSpan % 64 == 0 ? 8 : 4;
    u32 rows[kRowBlocks][kFragments], words[kGroups / kAlongN][4];
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) load_rows(rows[block], lane, x, block * 8);
    MPK_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      MPK_UNROLL for (int group = 2 * pair; group < 2 * pair + 2 && group < kGroups; ++group) {
        if (group % kAlongN == 0) load_weights(words[group / kAlongN], lane, tile, group, k);
      }
      const auto weights = [&](int side, int at) {
        const int group = 2 * pair + side, place = group % kAlongN * kAlongK + at % kAlongK;
        return group < kGroups
                   ? decode_pair<typename S::WeightCode, X>(words[group / kAlongN][at / kAlongK], place)
                   : 0;
      };
      MPK_UNROLL for (int first = 0; first < kFragments; first += kRun) {
        float run[kRowBlocks][4] = {};
        MPK_UNROLL for (int at = first; at < first + kRun; at += 2) {
          const u32 a[4] = {weights(0, at), weights(1, at), weights(0, at + 1), weights(1, at + 1)};
          MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) {
            ptx::mma<X>(S::kScaleSpan ? run[block] : sums.of_pair[pair][block][at / 2 % kChains], a[0], a[1],
                        a[2], a[3], rows[block][at], rows[block][at + 1]);
          }
        }
        MPK_UNROLL for (int side = 0; S::kScaleSpan && side < 2 && 2 * pair + side < kGroups; ++side) {
          const float factor = scale(2 * pair + side, first * 8);
          MPK_UNROLL for (int at = 0; at < 2 * kRowBlocks; ++at) {
            float& sum = sums.of_pair[pair][at / 2][0][2 * side + at % 2];
            sum = fmaf(run[at / 2][2 * side + at % 2], factor, sum);
          }
        }
      }
    }
  }

  // A lane's column of a group, at its two k of the eight from `k + step`.
  template <class Routine>
  static MPK_INLINE float2 decode_two(u32 lane, char* tile, int group, u32 k, u32 step) {
    const u32 first_n = group % kBranchGroups * 8, n = lane / 4, at = lane % 4 * 2;
    const Branch part = branch_of(tile, group).from_row(S::kIsKMajor ? first_n : k / S::kPackedK);
    if constexpr (S::kPackedK == 2) {
      const auto both = (S::kIsKMajor ? part.template get<1>(n, (k + at) / 2, step / 2)
                                      : part.template get<1>((step + at) / 2, n, first_n))[0];
      return {Routine::decode(both, 0), Routine::decode(both, 1)};
    } else if constexpr (S::kIsKMajor) {
      const auto both = part.template get<2>(n, k + at, step);
      return {Routine::decode(both[0], 0), Routine::decode(both[1], 0)};
    } else {
      const auto decode = [&](u32 row) {
        const auto stored = part.from_row(step).template get<1>(row, n / S::kPackedN, first_n / S::kPackedN);
        return Routine::decode(stored[0], n % S::kPackedN);
      };
      return {decode(at), decode(at + 1)};
    }
  }

  // Four lanes share a column, and each takes two neighbouring k of every eight. That is how a matrix
  // load deals out 16-bit elements, so those need far fewer loads.
  template <class Routine, class Scale>
  static MPK_INLINE void multiply_in_float(Sums& sums, u32 lane, const float* x, char* tile, u32 k,
                                           Scale scale) {
    constexpr bool kByMatrix = sizeof(Weight) == 2;
    constexpr int kTogether = kByMatrix ? 8 : kGroups;
    MPK_UNROLL for (int first = 0; first < kGroups; first += kTogether) {
      u32 words[kTogether][4];
      if constexpr (kByMatrix) {
        MPK_UNROLL for (int group = first; group < first + kTogether && group < kGroups; ++group) {
          load_weights(words[group - first], lane, tile, group, k);
        }
      }
      MPK_UNROLL for (int step = 0; step < kBlock; step += 8) {
        const u32 at = step + lane % 4 * 2;
        float2 pairs[S::kRows];
        MPK_UNROLL for (int row = 0; row < S::kRows; ++row) {
          pairs[row] = *reinterpret_cast<const float2*>(x + row * S::kXPitch + at);
        }
        MPK_UNROLL for (int group = first; group < first + kTogether && group < kGroups; ++group) {
          float2 two;
          if constexpr (kByMatrix) {
            const Pack<Weight, 2> both{{words[group - first][step / 8]}};
            two = {Routine::decode(both[0], 0), Routine::decode(both[1], 0)};
          } else {
            two = decode_two<Routine>(lane, tile, group, k, step);
          }
          const float factor = scale(group, step / 32 * 32);
          two = {S::scaled(two.x, factor), S::scaled(two.y, factor)};
          MPK_UNROLL for (int row = 0; row < S::kRows; ++row) {
            float& sum = sums.of_group[group][row];
            sum = fmaf(two.y, pairs[row].y, fmaf(two.x, pairs[row].x, sum));
          }
        }
      }
    }
  }

  static MPK_INLINE void store_part(Sums& sums, u32 lane, float* part) {
    MPK_UNROLL for (int group = 0; group < kGroups; ++group) {
      float* column = part + column_of(group, lane);
      if constexpr (kUsesMma) {
        MPK_UNROLL for (int at = 0; at < 2 * kRowBlocks; ++at) {
          const auto& chains = sums.of_pair[group / 2][at / 2];
          const int row = at / 2 * 8 + lane % 4 * 2 + at % 2, held = group % 2 * 2 + at % 2;
          const float sum = kChains == 2 ? chains[0][held] + chains[kChains - 1][held] : chains[0][held];
          if (row < S::kRows) column[row * S::kColumns] = sum;
        }
      } else {
        MPK_UNROLL for (int row = 0; row < S::kRows; ++row) {
          float sum = sums.of_group[group][row];
          sum += ptx::shuffle_xor(sum, 1);
          sum += ptx::shuffle_xor(sum, 2);
          if (lane % 4 == 0) column[row * S::kColumns] = sum;
        }
      }
    }
  }
};

}  // namespace mpk
