// A warp's weights from a tile of the ring, decoded for tensor cores, and in their own order along k.
//
// `ProductBlocks` permutes x to suit packed weights. A warpgroup's x stays in shared memory, so here each
// lane picks its two numbers out of a word that it shares with its neighbours.
#pragma once

#include "cuda/product_blocks.h"
#include "cuda/wgmma.h"

namespace mpk {

template <class S, int kWidth>
struct WeightFragments {
  using Blocks = ProductBlocks<S, 8, kWidth>;
  using Code = typename S::WeightCode;
  using Packed = typename Blocks::Packed;
  static_assert(S::kScaling == Scaling::kAfter && Blocks::kGroups % 2 == 0);

  u32 lane, slice, first_k;  // of the tile
  char* tile;
  typename Blocks::Opened opened;

  MPK_INLINE WeightFragments(u32 lane, u32 slice, char* tile, u32 first_k)
      : lane(lane), slice(slice), first_k(first_k), tile(tile), opened(Blocks::open(lane, tile, slice)) {}

  // Of some pairs of groups of columns, from a constant step further along k. No k shares a bit with
  // `first_k`.
  template <int kPairs, int kCount, class Spilled>
  MPK_INLINE void load(Fragment<typename S::X> (&to)[kPairs][kCount], int first_pair, u32 step,
                       Spilled spilled) const {
    const auto each = [&](auto use) {
      MPK_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        MPK_UNROLL for (int at = 0; at < kCount; at += 2)
            use(to[pair] + at, first_pair + pair, step + at * 16);
      }
    };
    each([&](auto two, int pair, u32 k) { load_two(two, pair, k); });
    if constexpr (S::kIsLossless) {  // last, since no load moves up across a branch
      const u32 escaped = opened.escaped >> Packed::bit_of(0, Blocks::n_block_of(slice, 0), first_k);
      each([&](auto two, int pair, u32 k) {
        const u32 branch = pair / Blocks::kBranchPairs;
        if (__builtin_expect(escaped >> Packed::bit_of(branch, Blocks::n_block_of(0, pair), k) & 1, 0)) {
          u32 decoded[8];
          MPK_UNROLL for (int at = 0; at < 8; ++at) decoded[at] = two[at / 4].words[at % 4];
          Blocks::packed_of(tile, pair)
              .patch(decoded, lane, Blocks::n_block_of(slice, pair), first_k + k,
                     [&](u32 slot) { return spilled(branch, int(slot)); });
          MPK_UNROLL for (int at = 0; at < 8; ++at) two[at / 4].words[at % 4] = decoded[at];
        }
      });
    }
  }

  // The same for floats, each of whose fragments becomes one for each term.
  template <int kPairs, int kCount>
  MPK_INLINE void convert(Fragment<typename S::X> (&to)[kPairs][kCount], int first_pair, u32 step) const {
    constexpr int kTerms = Blocks::kTerms;
    MPK_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      MPK_UNROLL for (int at = 0; at < kCount / kTerms * 4; ++at) {
        const float2 two = Blocks::template decode_two<void, true>(
            lane, tile, 2 * (first_pair + pair) + at % 2, first_k, step + at / 2 * 8, slice);
        MPK_UNROLL for (int term = 0; term < kTerms; ++term) to[pair][at / 4 * kTerms + term].words[at % 4] =
            term_of<typename S::X, kTerms>(two, term);
      }
      MPK_UNROLL for (auto& fragment : to[pair]) ptx::pin(fragment.words);
    }
  }

 private:
  MPK_INLINE void load_two(Fragment<typename S::X>* to, int pair, u32 step) const {
    if constexpr (S::kIsLossless) {
      const Packed packed = Blocks::packed_of(tile, pair);
      u32 k_scales[4], decoded[8];
      packed.load_k_scales(k_scales, lane, first_k + step);
      Packed::decode(decoded, packed.load(lane, Blocks::n_block_of(slice, pair), first_k + step),
                     opened.n_scales[pair], k_scales);
      MPK_UNROLL for (int at = 0; at < 8; ++at) to[at / 4].words[at % 4] = decoded[at];
    } else if constexpr (Blocks::kLoadsPairs) {
      MPK_UNROLL for (int at = 0; at < 2; ++at)
          Blocks::load_pair(to[at].words, lane, tile, slice, pair, first_k, step + at * 16);
    } else {
      MPK_UNROLL for (int side = 0; side < 2; ++side) {
        u32 decoded[4];
        load_group(decoded, 2 * pair + side, step);
        MPK_UNROLL for (int at = 0; at < 4; ++at) to[at / 2].words[at % 2 * 2 + side] = decoded[at];
      }
    }
  }

  // Each of the four has eight along k.
  MPK_INLINE void load_group(u32 (&to)[4], int group, u32 step) const {
    const auto branch = Blocks::branch_of(tile, group);
    const u32 column = Blocks::column_of(group % Blocks::kBranchGroups, lane), own_k = lane % 4 * 2;
    constexpr int kInWord = 32 / Code::kBits, kPacked = S::kPackedK;
    if constexpr (Blocks::kAlongK == 1) {
      Blocks::load_weights(to, lane, tile, slice, group, first_k + step);
      MPK_UNROLL for (u32& word : to) word = Blocks::decode(word, group % Blocks::kAlongN);
    } else if constexpr (S::kIsKMajor) {
      const auto own = branch.from_row(slice * kWidth + group % Blocks::kBranchGroups * 8);
      if constexpr (kInWord == 8) {
        const auto chunk =
            *ptx::shared_pointer<Words<16>>(own.address(lane / 4, first_k / kPacked, step / kPacked));
        MPK_UNROLL for (int at = 0; at < 4; ++at) to[at] = decode_two(chunk.words[at], own_k);
      } else {
        MPK_UNROLL for (int at = 0; at < 4; ++at) {
          const u32 from =
              own.address(lane / 4, (first_k + own_k / 4 * 4) / kPacked, (step + at * 8) / kPacked);
          to[at] = decode_two(*ptx::shared_pointer<u32>(from), own_k % 4);
        }
      }
    } else {
      constexpr int kColumns = 4 / sizeof(typename S::Weight);  // of a word
      MPK_UNROLL for (int at = 0; at < 4; ++at) {
        const u32 row = (first_k + step + at * 8 + own_k) / kPacked;
        const u32 word =
            *ptx::shared_pointer<u32>(branch.address(row, (slice * kWidth + column) / kColumns * kColumns));
        to[at] = decode_two(word, column % kColumns * kPacked + own_k % kPacked);
      }
    }
  }

  // Where each of a word's numbers lies: a hexadecimal digit for each, from the first up.
  static MPK_INLINE constexpr u32 fields() {
    u32 fields = 0;
    for (int field = 0; field < 32 / Code::kBits; ++field)
      fields |= field << 4 * (Blocks::kHasWords ? S::kOrder >> 4 * field & 7 : field ^ Code::kIsSwapped);
    return fields;
  }

  // A word's numbers from an even `part` on, one in each half.
  static MPK_INLINE u32 decode_two(u32 word, u32 part) {
    constexpr u32 kFields = fields();
    const u32 first = kFields >> 4 * part & 7, second = kFields >> 4 * part + 4 & 7;
    if constexpr (kIsE4M3<Code>) {
      return decode_e4m3<Code, typename S::X>(
          ptx::permute_with_signs(word, first * 0x11 + second * 0x1100 + 0x8080));
    } else if constexpr (Code::kBits == 8) {
      return Blocks::decode(__byte_perm(word, 0, first * 0x11 + second * 0x1100), 0);
    } else if constexpr (kFields == 0x76543210) {
      return Blocks::decode(__byte_perm(word, 0, 0x4440 + part / 2) * 0x1001, Code::kIsSwapped);
    } else {
      return Blocks::decode(__byte_perm(word >> 4 * first, word >> 4 * second, 0x5410), Code::kIsSwapped);
    }
  }
};

}  // namespace mpk
