// Attention over wide heads. Each warp treats a slice of 64 features as a head of its own: the warps add up
// their logits through shared memory, each finds the same weights, and each sums its own slice of the values.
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
  using Keys = typename Slice::Keys;
  using Values = typename Slice::Values;
  using Query = typename S::Query;
  static constexpr int kSteps = Slice::kSteps, kRowBlocks = Slice::kRowBlocks;
  static constexpr int kFirstSlices = ceil_div(S::kKeySize, kSliceSize);
  static constexpr int kKeySlices = kFirstSlices + ceil_div(S::kRestSize, kSliceSize);
  static constexpr int kValueSlices = ceil_div(S::kValueSize, kSliceSize);
  static constexpr int kKeyTurns = ceil_div(kKeySlices, kWarps),
                       kKeyWarps = kKeyTurns > 1 ? kWarps : kKeySlices;
  static_assert(kValueSlices <= kWarps && S::kTileSlots == Slice::kWarpSlots && S::kMembers == 1);

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    const auto key = Routine::keys(w, addresses, task);
    const auto rest = Routine::rests(w, addresses, task);
    const auto value = Routine::values(w, addresses, task);
    const TileRange mine = Routine::own_tiles(w, addresses, task)(w, 0);
    MPK_ROLLED for (int tile = mine.first; tile < mine.end; tile += mine.stride) {
      const int first = tile * S::kTileSlots;
      ring::produce(w, [&](char* data) {
        fill<Keys, S::kKeySize>(w, data, first, key);
        fill<Keys, S::kRestSize>(w, data + kFirstSlices * Keys::kBytes, first, rest);
      });
      if constexpr (!S::kKeysAreValues)
        ring::produce(w, [&](char* data) { fill<Values, S::kValueSize>(w, data, first, value); });
    }
  }

  // Until the last tile, `sums` holds the warps' logits, for two tiles in turn.
  template <class Routine, class Score, class WeightOf, class ShareOf, class KeyPatch, class ValuePatch,
            class RestPatch>
  static MPK_INLINE void attend(Worker& w, Addresses, int, int, TileRange mine, Local<Query> query,
                                Score score, WeightOf weight_of, ShareOf share_of, KeyPatch key_patch,
                                ValuePatch value_patch, Local<float> sums, RestPatch rest_patch) {
    constexpr int kWarpVectors = kRowBlocks * kSteps * 32, kTileVectors = kKeyWarps * kWarpVectors;
    const int warp = warp_id();
    const auto query_of = [&](int turn) {
      return Local<Query>{query.data + min(turn * kWarps + warp, kKeySlices - 1) * kSliceSize};
    };
    // The first turn's have the running sums, and the others only a query.
    typename Slice::Rows blocks[kKeyTurns][kRowBlocks] = {};
    MPK_UNROLL for (int turn = 0; turn < kKeyTurns; ++turn) {
      MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block)
          Slice::begin(lane_id(), blocks[turn][block], block, query_of(turn));
    }
    int parity = 0;
    MPK_ROLLED for (int tile = mine.first; tile < mine.end; tile += mine.stride, parity ^= 1) {
      const int lane = lane_id(), slot = tile * S::kTileSlots;
      float4* exchanged = reinterpret_cast<float4*>(sums.data) + parity * kTileVectors + lane;
      const auto post_logits = [&](char* data) {
        float held[kRowBlocks][kSteps][4] = {};
        MPK_UNROLL for (int turn = 0; turn < kKeyTurns; ++turn) {
          const int slice = turn * kWarps + warp;
          if (slice >= kKeySlices) break;
          const Keys keys{data + slice * Keys::kBytes};
          if (slice < kFirstSlices) {
            replace<typename S::Key, S::kKeySize>(lane, key_patch, keys, slice, slot);
          } else {
            replace<typename S::Key, S::kRestSize>(lane, rest_patch, keys, slice - kFirstSlices, slot);
          }
          __syncwarp();
          for_each_fragment([&](int block, int step) {
            Slice::template find_logits<Routine>(lane, held[block][step], blocks[turn][block], block,
                                                 query_of(turn), keys, step * 16);
          });
        }
        if (warp >= kKeyWarps) return;
        for_each_fragment([&](int block, int step) {
          const float* own = held[block][step];
          exchanged[warp * kWarpVectors + (block * kSteps + step) * 32] = {own[0], own[1], own[2], own[3]};
        });
      };
      const auto add_values = [&](char* data) {
        w.sync();
        if (warp >= kValueSlices) return;
        const Values values{data + warp * Values::kBytes};
        if constexpr (!S::kKeysAreValues) {
          replace<typename S::Value, S::kValueSize>(lane, value_patch, values, warp, slot);
          __syncwarp();
        }
        float held[kRowBlocks][kSteps][4] = {};
        for_each_fragment([&](int block, int step) {
          float* own = held[block][step];
          MPK_UNROLL for (int other = 0; other < kKeyWarps; ++other) {
            const float4 part = exchanged[other * kWarpVectors + (block * kSteps + step) * 32];
            own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
          }
        });
        MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block)
            Slice::weigh(lane, held[block], blocks[0][block], block, slot, score, weight_of, share_of);
        for_each_fragment([&](int block, int step) {
          Slice::template add_values<Routine>(lane, blocks[0][block], held[block][step], values, step * 16);
        });
      };
      ring::consume(w, [&](char* data) {
        post_logits(data);
        if constexpr (S::kKeysAreValues) add_values(data);
      });
      if constexpr (!S::kKeysAreValues) ring::consume(w, add_values);
    }
    w.sync();
    if (warp < kValueSlices) {
      MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) store(warp, blocks[0][block], block, sums);
    }
    w.sync();
  }

 private:
  template <class Use>
  static MPK_INLINE void for_each_fragment(Use use) {
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) {
      MPK_UNROLL for (int step = 0; step < kSteps; ++step) use(block, step);
    }
  }

  // Slices lie one after another, and the last ends in zeros.
  template <class TileT, int kSize, class Address>
  static MPK_INLINE void fill(Worker& w, char* data, int first_slot, Address address) {
    const int count = S::kSlots % S::kTileSlots == 0 ? S::kTileSlots : S::kSlots - first_slot;
    MPK_UNROLL for (int first = 0; first < kSize; first += kSliceSize) {
      TileT{data + first / kSliceSize * TileT::kBytes}.fill(
          thread_id() - kThreads, count, kSize - first,
          [&](int s, int at) { return address(w, 0, first_slot + s, first + at); });
    }
  }

  template <class T, int kSize, class PatchT, class TileT>
  static MPK_INLINE void replace(int lane, PatchT whole, TileT tile, int slice, int first_slot) {
    if constexpr (!kSame<PatchT, NoPatch>) {
      const auto value = [&](int s, int at) {
        const int feature = slice * kSliceSize + at;
        const auto fresh = whole.value(s, min(feature, kSize - 1));
        return kSize % kSliceSize == 0 || feature < kSize ? fresh : decltype(fresh)();
      };
      Slice::template apply<T, kSliceSize>(lane, patch(whole.is_new, value), tile, 0, first_slot);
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
