// What both products are made of: one warp's work on a block of a weight's tile.
//
// On tensor cores the weight is the 16-row operand, and x the 8-column one:
//
//   weights [16 columns, 16 of k]  x  x [16 of k, 8 rows]  ->  sums [16 columns, 8 rows]
//
// A lane holds column `lane / 4` of each of two groups, for the rows `lane % 4 * 2` and the next.
#pragma once

#include "cuda/codes.h"
#include "cuda/product_stream.h"

namespace mpk {

// A warp sums kRows rows by kWidth columns of each branch.
template <class S, int kRows, int kWidth>
struct ProductBlocks : ProductStream<S> {
  using Weight = typename S::Weight;
  using X = typename S::X;
  using Code = typename S::WeightCode;
  static constexpr bool kUsesMma = !kSame<X, float>;
  static constexpr int kBlock = S::kBlock, kBlocks = (S::kDepth + kBlock - 1) / kBlock;
  static constexpr int kTileBlocks = S::kTileDepth / kBlock;
  // Matrices are loaded in halves of words, and a half holds this many weights along k and along n.
  // But weights that are rounded to X are read and converted one by one, as for float arithmetic.
  static constexpr bool kIsConverted = kSame<Weight, float> || S::kScaling == Scaling::kRounded;
  // Floats that the program does not round reach tensor cores as several terms.
  static constexpr int kTerms =
      kUsesMma && kSame<Weight, float> && Code::kCoding == Coding::kVerbatim && S::kScaling == Scaling::kAfter
          ? 3
          : 1;
  static constexpr bool kLoadsMatrices = kUsesMma && !kIsConverted;
  static constexpr bool kHasWords = kLoadsMatrices && sizeof(Weight) == 4;
  static constexpr int kPerHalf = kLoadsMatrices ? 16 / Code::kBits : 1;
  static constexpr int kAlongK = !kLoadsMatrices                   ? 1
                                 : S::kIsKMajor || S::kPackedK > 2 ? kPerHalf
                                                                   : S::kPackedK;
  static constexpr int kAlongN = kPerHalf / kAlongK;
  // A group is eight columns, kAlongN apart.
  static constexpr int kBranchGroups = kWidth / 8, kGroups = S::kBranches * kBranchGroups;
  // Tensor cores take two groups and eight rows at a time; two chains hide their latency if that is all.
  static constexpr int kPairs = (kGroups + 1) / 2, kRowBlocks = (kRows + 7) / 8;
  static constexpr int kChains = kPairs * kRowBlocks == 1 && S::kScaleSpan == 0 && kTerms == 1 ? 2 : 1;
  using Branch = typename ProductStream<S>::Branch;
  using Packed = LosslessTile<S>;
  struct Sums {
    float of_pair[kPairs][kRowBlocks][kChains][4];  // on tensor cores
    float of_group[kGroups][kRows];                 // in float
  };

  // Terms go by runs too, since tensor cores round towards zero, which their long sums would show.
  static constexpr bool kScalesRuns =
      (S::kScaleSpan != 0 && S::kScaling == Scaling::kAfter && !S::kScalesWeights) || kTerms > 1;
  static constexpr int kShortestRun = S::kScaleSpan % 32 == 0 ? 32 : 16;
  static constexpr int kTiles = (kBlocks + kTileBlocks - 1) / kTileBlocks;
  static constexpr bool kLoadsPairs = sizeof(Weight) == 2 && kGroups % 2 == 0;
  static constexpr int kFragments = 4 * kAlongK;  // of eight along k, in a block
  // Zero points leave a run's sum, times its sum of x. So can whatever else a quicker decoding adds.
  static constexpr bool kSumsX = S::kHasZeros && !S::kShiftsWeights;
  static constexpr bool kIsRaised = kSumsX && Code::kCoding == Coding::kInteger && Code::kBits == 4;

  static MPK_INLINE Branch branch_of(char* tile, int group) {
    return {tile + group / kBranchGroups * Branch::kBytes};
  }

  static MPK_INLINE int column_of(int group, u32 lane) {
    const int own = group % kBranchGroups;
    const int field = (own / kAlongN * 8 + lane / 4) * kAlongN + own % kAlongN;
    if constexpr (kHasWords && S::kPackedN > 1) {
      const int place = field % S::kPackedN;
      return group / kBranchGroups * S::kPaddedWidth + field - place + (S::kOrder >> 4 * place & 7);
    } else {
      return group / kBranchGroups * S::kPaddedWidth + field;
    }
  }

  static MPK_INLINE void load_rows(u32 (&to)[kFragments], u32 lane, const X* x, int first_row) {
    if constexpr (kAlongK == 1) {
      const X* row = x + min(first_row + lane % 8, kRows - 1u) * S::kXPitch;
      ptx::load_matrices<false>(to, ptx::shared_address(row + lane / 8 * 8));
    } else {
      const X* row = x + min(first_row + lane / 4, kRows - 1u) * S::kXPitch + lane % 4 * 2 * kAlongK;
      MPK_UNROLL for (int at = 0; at < kFragments; at += kAlongK)
          load_matching<kAlongK, S::kOrder>(to + at, row + at * 8);
    }
  }

  // A block of the kAlongN groups from this one on, for the warp that has this slice of the tile's columns.
  static MPK_INLINE void load_weights(u32 (&to)[4], u32 lane, char* tile, u32 slice, int group, u32 k) {
    const int unit = group % kBranchGroups / kAlongN;
    constexpr int kChunk = Branch::kChunk, kUnits = kBranchGroups / kAlongN;
    u32 from;
    if constexpr (S::kPackedK > 2 && !S::kIsKMajor) {  // a matrix load would part a word's halves
      const Branch own = branch_of(tile, group).from_row(k / S::kPackedK);
      MPK_UNROLL for (int at = 0; at < 4; ++at) to[at] =
          own.template get<1>(at * 4 + lane % 4, slice * kWidth + unit * 8 + lane / 4).words[0];
      return;
    } else if constexpr (S::kIsKMajor) {
      const Branch own = Branch{tile}.from_row(slice * kWidth + unit * 8);
      from = own.address(lane % 8, (k / (8 * kAlongK) + lane / 8) * kChunk);
    } else if constexpr (kWidth == S::kPaddedWidth || (kUnits & (kUnits - 1)) == 0) {
      from = Branch{tile}.from_row(k / kAlongK).address(lane, slice * kUnits * kChunk, unit * kChunk);
    } else {
      from = Branch{tile}.from_row(k / kAlongK).address(lane, (slice * kUnits + unit) * kChunk);
    }
    ptx::load_matrices<!S::kIsKMajor>(to, from + group / kBranchGroups * Branch::kBytes);
  }

  // Sixteen along k of two groups of 16-bit weights, as a tensor core takes them: no register needs moving.
  static MPK_INLINE void load_pair(u32 (&to)[4], u32 lane, char* tile, u32 slice, int pair, u32 k, u32 step) {
    const auto of_side = [&](auto place) {
      const int second = 2 * pair + 1 < kGroups ? 2 * pair + 1 : 2 * pair;
      return place(2 * pair) + lane / 8 % 2 * (place(second) - place(2 * pair));
    };
    const u32 branch = of_side([](int group) { return group / kBranchGroups * Branch::kBytes; });
    const u32 column = slice * kWidth + of_side([](int group) { return group % kBranchGroups * 8; });
    const u32 from = S::kIsKMajor ? Branch{tile}.from_row(column).address(lane % 8, k + lane / 16 * 8, step)
                                  : Branch{tile}.from_row(k + step).address(lane / 16 * 8 + lane % 8, column);
    ptx::load_matrices<!S::kIsKMajor>(to, from + branch);
  }

  // What a warp reads once from a lossless tile, for all of its blocks.
  struct Opened {
    u32 n_scales[kPairs][2], escaped;
  };

  static MPK_INLINE Opened open(u32 lane, char* tile, u32 slice) {
    Opened opened = {};
    if constexpr (S::kIsLossless) {
      opened.escaped = Packed::find_escapes(lane, tile);
      MPK_UNROLL for (int pair = 0; pair < kPairs; ++pair) packed_of(tile, pair)
          .load_n_scales(opened.n_scales[pair], lane, n_block_of(slice, pair));
    }
    return opened;
  }

  // Adds the products of one block along k, from `k` of the tile on. `spilled(branch, slot)` is for `Packed`.
  template <class Routine, class Scale, class Spilled>
  static MPK_INLINE void multiply_block(Sums& sums, u32 lane, const X* x, char* tile, const Opened& opened,
                                        u32 slice, u32 k, Scale scale, Spilled spilled) {
    if constexpr (S::kIsLossless) {
      multiply_lossless<Routine>(sums, lane, x, tile, opened, slice, k, scale, spilled);
    } else if constexpr (kLoadsMatrices) {
      multiply_on_tensor_cores(sums, lane, x, tile, slice, k, scale);
    } else if constexpr (kUsesMma) {
      multiply_converted<Routine>(sums, lane, x, tile, slice, k, scale);
    } else {
      multiply_in_float<Routine>(sums, lane, x, tile, k, scale);
    }
  }

  // Finds the address only when a block is spilled, which keeps it out of the registers.
  template <class Routine>
  static MPK_INLINE auto spills_of(Worker& w, Addresses addresses, int task, int round) {
    if constexpr (S::kIsLossless) {
      return [=, &w](int branch, int slot) {
        return Routine::spilled(w, addresses, task)(w, round, branch, slot);
      };
    } else {
      return nullptr;
    }
  }

  static constexpr int kBranchPairs = (kBranchGroups + 1) / 2;
  static MPK_INLINE Packed packed_of(char* tile, int pair) {
    return {tile + pair / kBranchPairs * Packed::kBytes};
  }
  static MPK_INLINE u32 n_block_of(u32 slice, int pair) { return slice * kBranchPairs + pair % kBranchPairs; }

  template <class Routine, class Scale, class Spilled>
  static MPK_INLINE void multiply_lossless(Sums& sums, u32 lane, const X* x, char* tile, const Opened& opened,
                                           u32 slice, u32 k, Scale scale, Spilled spilled) {
    u32 rows[kRowBlocks][kFragments], k_scales[S::kBranches][4];
    typename Packed::Coded coded[kPairs];
    const auto load = [&](int pair) {
      if (pair % kBranchPairs == 0)
        packed_of(tile, pair).load_k_scales(k_scales[pair / kBranchPairs], lane, k);
      coded[pair] = packed_of(tile, pair).load(lane, n_block_of(slice, pair), k);
    };
    const u32 escaped = opened.escaped >> Packed::bit_of(0, n_block_of(slice, 0), k);
    load(0);
    if constexpr (kUsesMma) {
      MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) load_rows(rows[block], lane, x, block * 8);
    }
    MPK_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      if (pair + 1 < kPairs) load(pair + 1);  // no load moves up across the branch for escapes
      const int branch = pair / kBranchPairs;
      u32 decoded[8];
      Packed::decode(decoded, coded[pair], opened.n_scales[pair], k_scales[branch]);
      if (__builtin_expect(escaped >> Packed::bit_of(branch, n_block_of(0, pair), 0) & 1, 0)) {
        packed_of(tile, pair).patch(decoded, lane, n_block_of(slice, pair), k, [&](u32 slot) {
          return spilled(branch, int(slot));
        });
      }
      multiply_decoded<Routine>(sums, lane, pair, decoded, x, rows, scale);
    }
  }

  template <class Routine, class Scale>
  static MPK_INLINE void multiply_decoded(Sums& sums, u32 lane, int pair, const u32 (&a)[8], const X* x,
                                          const u32 (&rows)[kRowBlocks][kFragments], Scale scale) {
    if constexpr (kUsesMma) {
      float run[kRowBlocks][4] = {};
      MPK_UNROLL for (int at = 0; at < kFragments; at += 2)
          multiply_pair(sums, run, pair, at, a + 2 * at, rows);
      add_run(sums, run, pair, 0, scale);
    } else {
      MPK_UNROLL for (int at = 0; at < 8; ++at) {
        const Pack<Weight, 2> both{{a[at]}};
        const float2 two{Routine::decode(both[0], 0), Routine::decode(both[1], 0)};
        const int group = 2 * pair + at % 2;
        MPK_UNROLL for (int row = 0; row < kRows; ++row) {
          const float* own = x + row * S::kXPitch + at / 2 * 8 + lane % 4 * 2;
          add_two(sums.of_group[group][row], two, scale(group, 0), *reinterpret_cast<const float2*>(own));
        }
      }
    }
  }

  // Sixteen along k, from fragment `at` on. With scales, the products go to the sums of their run.
  static MPK_INLINE void multiply_pair(Sums& sums, float (&run)[kRowBlocks][4], int pair, int at,
                                       const u32* a, const u32 (&rows)[kRowBlocks][kFragments]) {
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) {
      ptx::mma<X>(kScalesRuns ? run[block] : sums.of_pair[pair][block][at / 2 % kChains], a[0], a[1], a[2],
                  a[3], rows[block][at], rows[block][at + 1]);
    }
  }

  template <class Scale>
  static MPK_INLINE void add_run(Sums& sums, const float (&run)[kRowBlocks][4], int pair, int k,
                                 Scale scale) {
    MPK_UNROLL for (int side = 0; kScalesRuns && side < 2 && 2 * pair + side < kGroups; ++side) {
      const float factor = scale(2 * pair + side, k).factor;
      MPK_UNROLL for (int at = 0; at < 2 * kRowBlocks; ++at) {
        float& sum = sums.of_pair[pair][at / 2][0][2 * side + at % 2];
        sum = fmaf(run[at / 2][2 * side + at % 2], factor, sum);
      }
    }
  }

  // With zero points. `totals` has the run's sums of x, for this lane's rows.
  template <class Scale>
  static MPK_INLINE void add_run(Sums& sums, const float (&run)[kRowBlocks][4], int pair, int k, Scale scale,
                                 const float (&totals)[kRowBlocks][4]) {
    MPK_UNROLL for (int side = 0; side < 2 && 2 * pair + side < kGroups; ++side) {
      auto own = scale(2 * pair + side, k);
      if constexpr (kIsRaised) own.zero += kRaised<Code> * (S::kZeros == Zeros::kAfterScale ? own.factor : 1);
      MPK_UNROLL for (int at = 0; at < 2 * kRowBlocks; ++at) {
        float& sum = sums.of_pair[pair][at / 2][0][2 * side + at % 2];
        sum = own.add(sum, run[at / 2][2 * side + at % 2], totals[at / 2][at % 2]);
      }
    }
  }

  static MPK_INLINE u32 decode(u32 word, int place) {
    if constexpr (Code::kCoding == Coding::kTable) {
      return look_up_pair<S>(word, place);
    } else if constexpr (kIsRaised) {
      return decode_raised_pair<Code, X>(word, place);
    } else {
      return decode_pair<Code, X>(word, place);
    }
  }

  static MPK_INLINE void add_two(float& sum, float2 weights, typename S::Scale factor, float2 x) {
    sum = fmaf(S::scaled(weights.y, factor), x.y, fmaf(S::scaled(weights.x, factor), x.x, sum));
  }

  template <class Scale>
  static MPK_INLINE void multiply_on_tensor_cores(Sums& sums, u32 lane, const X* x, char* tile, u32 slice,
                                                  u32 k, Scale scale) {
    // How many fragments share a scale, wherever the block lies.
    constexpr int kRun = S::kScaleSpan % kBlock == 0 ? kFragments : S::kScaleSpan % 64 == 0 ? 8 : 4;
    u32 rows[kRowBlocks][kFragments], words[kGroups / kAlongN][4];
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) load_rows(rows[block], lane, x, block * 8);
    float totals[kFragments / kRun][kRowBlocks][4] = {};
    MPK_UNROLL for (int at = 0; kSumsX && at < kFragments; at += 2) {
      constexpr u32 kOnes = Pairs<X>::of(1);
      MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) ptx::mma<X>(
          totals[at / kRun][block], kOnes, kOnes, kOnes, kOnes, rows[block][at], rows[block][at + 1]);
    }
    MPK_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      MPK_UNROLL for (int group = 2 * pair; group < 2 * pair + 2 && group < kGroups; ++group) {
        if (!kLoadsPairs && group % kAlongN == 0)
          load_weights(words[group / kAlongN], lane, tile, slice, group, k);
      }
      const auto weights = [&](int side, int at) {
        const int group = 2 * pair + side, place = group % kAlongN * kAlongK + at % kAlongK;
        if (group >= kGroups) return 0u;
        const u32 two = decode(words[group / kAlongN][at / kAlongK], place);
        // Of a matrix load's chunk, this lane has a quarter.
        const int own_k = at / kAlongK * 8 * kAlongK + (kAlongK > 2 ? lane % 4 * 2 * kAlongK : 0);
        if constexpr (S::kScalesWeights) return ColumnScale<S>(scale(group, own_k)).applied(two);
        return two;
      };
      MPK_UNROLL for (int first = 0; first < kFragments; first += kRun) {
        float run[kRowBlocks][4] = {};
        MPK_UNROLL for (int at = first; at < first + kRun; at += 2) {
          u32 a[4];
          if constexpr (kLoadsPairs) {
            load_pair(a, lane, tile, slice, pair, k, at * 8);
          } else {
            a[0] = weights(0, at), a[1] = weights(1, at), a[2] = weights(0, at + 1),
            a[3] = weights(1, at + 1);
          }
          multiply_pair(sums, run, pair, at, a, rows);
        }
        if constexpr (kSumsX) {
          add_run(sums, run, pair, first * 8, scale, totals[first / kRun]);
        } else {
          add_run(sums, run, pair, first * 8, scale);
        }
      }
    }
  }

  template <class Routine, class Scale>
  static MPK_INLINE void multiply_converted(Sums& sums, u32 lane, const X* x, char* tile, u32 slice, u32 k,
                                            Scale scale) {
    static_assert(kBlock == 32 && !(kScalesRuns && S::kHasZeros));
    constexpr bool kIsRaw = kSame<Weight, float> && S::kScaling == Scaling::kAfter;
    u32 rows[kRowBlocks][kFragments];
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) load_rows(rows[block], lane, x, block * 8);
    MPK_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      float run[kRowBlocks][4] = {};
      float2 a[2 * kFragments] = {};
      MPK_UNROLL for (int group = 2 * pair; group < 2 * pair + 2 && group < kGroups; ++group) {
        MPK_UNROLL for (int at = 0; at < kFragments; ++at) {
          const auto factor = scale(group, at * 8 / kShortestRun * kShortestRun);
          float2 two = decode_two<Routine, kIsRaw>(lane, tile, group, k, at * 8, slice);
          if constexpr (S::kScaling == Scaling::kRounded) two = {factor(two.x), factor(two.y)};
          a[2 * at + group % 2] = two;
        }
      }
      MPK_UNROLL for (int at = 0; at < kFragments; at += 2) {
        MPK_UNROLL for (int term = 0; term < kTerms; ++term) {
          u32 words[4];
          MPK_UNROLL for (int word = 0; word < 4; ++word) words[word] =
              term_of<X, kTerms>(a[2 * at + word], term);
          multiply_pair(sums, run, pair, at, words, rows);
        }
      }
      add_run(sums, run, pair, 0, scale);
    }
  }

  // A lane's column of a group, at its two k of the eight from `k + step`.
  // With kIsRaw, their decoding is only the rounding that the caller does anyway.
  template <class Routine, bool kIsRaw = false>
  static MPK_INLINE float2 decode_two(u32 lane, char* tile, int group, u32 k, u32 step, u32 slice = 0) {
    // A constant step must share no bit with the column, and a slice's columns may.
    constexpr bool kIsWhole = kWidth == S::kPaddedWidth || S::kIsKMajor;
    const u32 own = slice * kWidth + group % kBranchGroups * 8;
    const u32 first_n = kIsWhole ? own : 0, n = lane / 4 + (kIsWhole ? 0 : own), at = lane % 4 * 2;
    const Branch part = branch_of(tile, group).from_row(S::kIsKMajor ? first_n : k / S::kPackedK);
    const auto decode = [](auto stored, int place) {
      if constexpr (kIsRaw) {
        return float(stored);
      } else {
        return Routine::decode(stored, place);
      }
    };
    if constexpr (S::kPackedK > 2) {
      const u32 word = (step + at) / S::kPackedK, first = (step + at) % S::kPackedK;
      const auto stored = S::kIsKMajor ? part.template get<1>(n, k / S::kPackedK + word)
                                       : part.template get<1>(word, first_n + n);
      return {decode(stored[0], first), decode(stored[0], first + 1)};
    } else if constexpr (S::kPackedK == 2) {
      const auto both = (S::kIsKMajor ? part.template get<1>(n, (k + at) / 2, step / 2)
                                      : part.template get<1>((step + at) / 2, n, first_n))[0];
      return {decode(both, 0), decode(both, 1)};
    } else if constexpr (S::kIsKMajor) {
      const auto both = part.template get<2>(n, k + at, step);
      return {decode(both[0], 0), decode(both[1], 0)};
    } else {
      const auto of_row = [&](u32 row) {
        const auto stored = part.from_row(step).template get<1>(row, n / S::kPackedN, first_n / S::kPackedN);
        return decode(stored[0], n % S::kPackedN);
      };
      return {of_row(at), of_row(at + 1)};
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
          load_weights(words[group - first], lane, tile, 0, group, k);
        }
      }
      MPK_UNROLL for (int step = 0; step < kBlock; step += 8) {
        const u32 at = step + lane % 4 * 2;
        float2 pairs[kRows];
        MPK_UNROLL for (int row = 0; row < kRows; ++row) {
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
          const auto factor = scale(group, step / kShortestRun * kShortestRun);
          MPK_UNROLL for (int row = 0; row < kRows; ++row)
              add_two(sums.of_group[group][row], two, factor, pairs[row]);
        }
      }
    }
  }

  template <int kPitch>
  static MPK_INLINE void store_part(Sums& sums, u32 lane, float* part) {
    MPK_UNROLL for (int group = 0; group < kGroups; ++group) {
      float* column = part + column_of(group, lane);
      if constexpr (kUsesMma) {
        MPK_UNROLL for (int at = 0; at < 2 * kRowBlocks; ++at) {
          const auto& chains = sums.of_pair[group / 2][at / 2];
          const int row = at / 2 * 8 + lane % 4 * 2 + at % 2, held = group % 2 * 2 + at % 2;
          const float sum = kChains == 2 ? chains[0][held] + chains[kChains - 1][held] : chains[0][held];
          if (row < kRows) column[row * kPitch] = sum;
        }
      } else {
        MPK_UNROLL for (int row = 0; row < kRows; ++row) {
          float sum = sums.of_group[group][row];
          sum += ptx::shuffle_xor(sum, 1);
          sum += ptx::shuffle_xor(sum, 2);
          if (lane % 4 == 0) column[row * kPitch] = sum;
        }
      }
    }
  }
};

}  // namespace mpk
