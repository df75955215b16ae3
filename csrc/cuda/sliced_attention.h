// Attention over wide heads. Each warp treats a slice of 64 features as a head of its own. For each tile:
//
//   1. Each warp posts its slices' share of the logits, a fragment for each 16 slots and 8 rows.
//   2. Each fragment is added up and scored by one warp.
//   3. Every warp finds the same weights, and sums its own slice of the values.
//
// A tile passes through the ring in pieces of kPieceSlots.
#pragma once

#include "cuda/head_attention.h"

namespace mpk {

template <class S>
struct OneSlice : S {
  static constexpr int kKeySize = kSliceSize, kValueSize = kSliceSize;
};

template <class S>
struct SlicedAttention : Attention<OneSlice<S>> {
  using Slice = Attention<OneSlice<S>>;
  using Query = typename S::Query;
  using KeyPiece = Tile<typename S::Key, S::kPieceSlots, kSliceSize>;
  using ValuePiece = Tile<typename S::Value, S::kPieceSlots, kSliceSize>;
  static constexpr int kPieces = S::kTileSlots / S::kPieceSlots, kPieceSteps = S::kPieceSlots / 16;
  static constexpr int kSteps = S::kTileSlots / 16, kRowBlocks = Slice::kRowBlocks;
  static constexpr int kFragments = kRowBlocks * kSteps;
  static constexpr int kFirstSlices = ceil_div(S::kKeySize, kSliceSize);
  static constexpr int kKeySlices = kFirstSlices + ceil_div(S::kRestSize, kSliceSize);
  static constexpr int kValueSlices = ceil_div(S::kValueSize, kSliceSize);
  // Slices beyond the number of warps go to other warps for each piece.
  static constexpr int kKeyWarps = kKeySlices < kWarps ? kKeySlices : kWarps,
                       kExtraSlices = kKeySlices - kKeyWarps;
  // The warps take as many pieces at once as the ring allows, so that their latencies overlap.
  static constexpr int kAtOnce = kPieces <= kRingTiles ? kPieces : 1;
  static constexpr bool kReadsOnce = S::kKeysAreValues && kAtOnce == kPieces;
  static_assert(kValueSlices <= kWarps && kFragments <= kWarps && kExtraSlices * kPieces <= kWarps);

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    const auto key = Routine::keys(w, addresses, task);
    const auto rest = Routine::rests(w, addresses, task);
    const auto value = Routine::values(w, addresses, task);
    const TileRange mine = Routine::own_tiles(w, addresses, task)(w, 0);
    MPK_ROLLED for (int tile = mine.first; tile < mine.end; tile += mine.stride) {
      const int first_slot = S::first_slot(mine, tile);
      produce_pieces(w, first_slot, [&](char* data, int first) {
        fill<KeyPiece, S::kKeySize>(w, data, first, key);
        fill<KeyPiece, S::kRestSize>(w, data + kFirstSlices * KeyPiece::kBytes, first, rest);
      });
      if constexpr (!kReadsOnce)
        produce_pieces(w, first_slot, [&](char* data, int first) {
          fill<ValuePiece, S::kValueSize>(w, data, first, value);
        });
    }
  }

  // Until the last tile, `sums` holds the scores, and after them each warp's logits.
  template <class Routine, class Score, class WeightOf, class ShareOf, class KeyPatch, class ValuePatch,
            class RestPatch>
  static MPK_INLINE void attend(Worker& w, Addresses, int, int, TileRange mine, Local<Query> query,
                                Score score, WeightOf weight_of, ShareOf share_of, KeyPatch key_patch,
                                ValuePatch value_patch, Local<float> sums, RestPatch rest_patch) {
    const int warp = warp_id();
    typename Slice::Rows blocks[kRowBlocks] = {};
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block)
        Slice::begin(lane_id(), blocks[block], block, slice_of(query, min(warp, kKeySlices - 1)));
    MPK_ROLLED for (int tile = mine.first; tile < mine.end; tile += mine.stride) {
      const int lane = lane_id(), first_slot = S::first_slot(mine, tile);
      float4* scores = reinterpret_cast<float4*>(sums.data) + lane;
      float4* logits = scores + kFragments * 32;
      float weights[kRowBlocks][kSteps][4];

      // `pieces(n)` is the data of piece `first + n`.
      const auto post_logits = [&](auto pieces, int first) {
        if (warp >= kKeyWarps) return;
        const auto patch_slice = [&](int slice, int piece, int count) {
          const auto keys = [&](int n) {
            return typename Slice::Keys{pieces(piece + n) + slice * KeyPiece::kBytes};
          };
          const int slot = first_slot + (first + piece) * S::kPieceSlots;
          if (S::kRestSize == 0 || slice < kFirstSlices) {
            replace<typename S::Key, S::kKeySize>(lane, key_patch, keys, count, slice, slot);
          } else {
            replace<typename S::Key, S::kRestSize>(lane, rest_patch, keys, count, slice - kFirstSlices, slot);
          }
        };
        patch_slice(warp, 0, kAtOnce);
        const int extra = kWarps + warp % kExtraOrOne, extra_piece = warp / kExtraOrOne - first;
        PieceLogits of_extra = {};
        if (kExtraSlices > 0 && within(extra_piece, kAtOnce)) {
          patch_slice(extra, extra_piece, 1);
          add_logits<Routine, false>(lane, of_extra, blocks, query, pieces(extra_piece), extra);
        }
        PieceLogits held[kAtOnce] = {};
        MPK_UNROLL for (int n = 0; n < kAtOnce; ++n)
            add_logits<Routine, Slice::kHoldsQuery>(lane, held[n], blocks, query, pieces(n), warp);
        MPK_UNROLL for (int n = 0; n < kAtOnce; ++n) {
          for_each_fragment([&](int block, int step) {
            float* own = held[n][block][step];
            if (kExtraSlices > 0 && n == extra_piece) {
              MPK_UNROLL for (int at = 0; at < 4; ++at) own[at] += of_extra[block][step][at];
            }
            const int fragment = block * kSteps + (first + n) * kPieceSteps + step;
            logits[(fragment * kKeyWarps + warp) * 32] = {own[0], own[1], own[2], own[3]};
          });
        }
      };
      const auto find_weights = [&] {
        w.sync();
        if (warp < kFragments)
          scores[warp * 32] = scored(lane, logits + warp * kKeyWarps * 32, warp / kSteps,
                                     first_slot + warp % kSteps * 16, score);
        w.sync();
        MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) {
          MPK_UNROLL for (int step = 0; step < kSteps; ++step) {
            const float4 four = scores[(block * kSteps + step) * 32];
            float* own = weights[block][step];
            own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
          }
          const auto as_it_is = [](int, int, float known) { return known; };
          Slice::weigh(lane, weights[block], blocks[block], block, first_slot, as_it_is, weight_of, share_of);
        }
      };
      const auto add_values = [&](auto pieces, int first) {
        if (warp >= kValueSlices) return;
        const auto values = [&](int n) {
          return typename Slice::Values{pieces(n) + warp * ValuePiece::kBytes};
        };
        if constexpr (!kReadsOnce)
          replace<typename S::Value, S::kValueSize>(lane, value_patch, values, kAtOnce, warp,
                                                    first_slot + first * S::kPieceSlots);
        MPK_UNROLL for (int n = 0; n < kAtOnce; ++n) {
          for_each_fragment([&](int block, int step) {
            Slice::template add_values<Routine>(
                lane, blocks[block], weights[block][(first + n) * kPieceSteps + step], values(n), step * 16);
          });
        }
      };

      if constexpr (kReadsOnce) {
        ring::consume_together<kPieces>(
            w, [&](auto pieces) { post_logits(pieces, 0), find_weights(), add_values(pieces, 0); });
      } else {
        consume_pieces(w, post_logits), find_weights(), consume_pieces(w, add_values);
      }
    }
    w.sync();
    if (warp < kValueSlices) {
      MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) store(warp, blocks[block], block, sums);
    }
    w.sync();
  }

 private:
  static constexpr int kExtraOrOne = kExtraSlices > 0 ? kExtraSlices : 1;
  using PieceLogits = float[kRowBlocks][kPieceSteps][4];

  static MPK_INLINE Local<Query> slice_of(Local<Query> query, int slice) {
    return {query.data + slice * kSliceSize};
  }

  // Of one piece.
  template <class Use>
  static MPK_INLINE void for_each_fragment(Use use) {
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) {
      MPK_UNROLL for (int step = 0; step < kPieceSteps; ++step) use(block, step);
    }
  }

  template <class Routine, bool kIsHeld>
  static MPK_INLINE void add_logits(int lane, PieceLogits& logits, const typename Slice::Rows* blocks,
                                    Local<Query> query, char* piece, int slice) {
    const typename Slice::Keys keys{piece + slice * KeyPiece::kBytes};
    for_each_fragment([&](int block, int step) {
      Slice::template find_logits<Routine, kIsHeld, true>(lane, logits[block][step], blocks[block], block,
                                                          slice_of(query, slice), keys, step * 16);
    });
  }

  template <class Use>
  static MPK_INLINE void consume_pieces(Worker& w, Use use) {
    MPK_UNROLL for (int first = 0; first < kPieces; first += kAtOnce)
        ring::consume_together<kAtOnce>(w, [&](auto pieces) { use(pieces, first); });
  }

  template <class Fill>
  static MPK_INLINE void produce_pieces(Worker& w, int first_slot, Fill fill) {
    MPK_ROLLED for (int at = 0; at < S::kTileSlots; at += S::kPieceSlots)
        ring::produce(w, [&](char* data) { fill(data, first_slot + at); });
  }

  // Slices lie one after another. Features and slots past the last are zeros.
  template <class Piece, int kSize, class Address>
  static MPK_INLINE void fill(Worker& w, char* data, int first_slot, Address address) {
    constexpr bool kIsEven = S::kSlots % S::kTileSlots == 0;
    const u32 count = kIsEven ? S::kPieceSlots : max(S::kSlots - first_slot, 0);
    const int start = kIsEven ? first_slot : min(first_slot, S::kSlots - 1);
    MPK_UNROLL for (int first = 0; first < kSize; first += kSliceSize) {
      Piece{data + first / kSliceSize * Piece::kBytes}.fill(
          thread_id() - kThreads, count, kSize - first,
          [&](int s, int at) { return address(w, 0, start + s, first + at); });
    }
  }

  // The warps' logits are added in a fixed order.
  template <class Score>
  static MPK_INLINE float4 scored(int lane, const float4* logits, int block, int first_slot, Score score) {
    float4 total = logits[0];
    MPK_UNROLL for (int warp = 1; warp < kKeyWarps; ++warp) {
      const float4 part = logits[warp * 32];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    const auto of = [&](int half, int side, float logit) {
      const int slot = min(first_slot + half * 8 + lane / 4, S::kSlots - 1);
      return score(Slice::real_row(Slice::row_of(lane, block, side)), slot, logit);
    };
    return {of(0, 0, total.x), of(0, 1, total.y), of(1, 0, total.z), of(1, 1, total.w)};
  }

  // Puts the step's new slots into one slice of `count` pieces. Few tiles have any.
  template <class T, int kSize, class PatchT, class Pieces>
  static MPK_INLINE void replace(int lane, PatchT whole, Pieces pieces, int count, int slice,
                                 int first_slot) {
    if constexpr (!kSame<PatchT, NoPatch>) {
      bool has_new = false;
      MPK_UNROLL for (int at = 0; at < count * S::kPieceSlots; at += 32) has_new |=
          whole.is_new(min(first_slot + at + lane, S::kSlots - 1));
      if (__builtin_expect(!__any_sync(~0u, has_new), 1)) return;
      const auto value = [&](int s, int at) {
        const int feature = slice * kSliceSize + at;
        const auto fresh = whole.value(s, min(feature, kSize - 1));
        return kSize % kSliceSize == 0 || feature < kSize ? fresh : decltype(fresh)();
      };
      MPK_ROLLED for (int n = 0; n < count; ++n) {
        Slice::template apply<T, kSliceSize, S::kPieceSlots>(lane, patch(whole.is_new, value), pieces(n), 0,
                                                             first_slot + n * S::kPieceSlots);
      }
      __syncwarp();
    }
  }

  static MPK_INLINE void store(int warp, typename Slice::Rows& rows, int block, Local<float> sums) {
    const int lane = lane_id();
    Slice::total_shares(rows);
    MPK_UNROLL for (int side = 0; side < 2; ++side) {
      const int m = Slice::row_of(lane, block, side);
      if (m >= S::kRows) continue;
      float* row = sums.data + m * S::kPitch;
      MPK_UNROLL for (int v = 0; v * 8 < kSliceSize; ++v) {
        const int column = warp * kSliceSize + Slice::column_of(lane, v);
        if (S::kValueSize % kSliceSize == 0 || column < S::kValueSize)
          row[column] = rows.out[v / 2][v % 2 * 2 + side];
      }
      if (warp == 0 && lane < 4) row[S::kTop] = rows.top[side], row[S::kSum] = rows.sum[side];
    }
  }
};

}  // namespace mpk
