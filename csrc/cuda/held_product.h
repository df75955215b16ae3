// A product so small that its latency is all that counts. Its weights wait for x in registers, and the warps
// take turns at blocks along k.
#pragma once

#include "cuda/narrow_product.h"

namespace mpk {

template <class S>
struct HeldProduct : Product<S> {
  using Blocks = typename Product<S>::Blocks;
  using Blocks::kBlock, Blocks::kBlocks, Blocks::kPairs, Blocks::kTileBlocks;
  static constexpr int kTurns = ceil_div(kBlocks, kWarps);

  struct Weights {
    u32 fragments[kTurns][kPairs][2][4];
  };

  static MPK_INLINE void hold(Worker& w, Weights& held) {
    const u32 thread = thread_id(), lane = thread % 32, warp = thread / 32;
    ring::consume_together<Blocks::kTiles>(w, [&](auto tile_of) {
      MPK_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
        const u32 block = block_of(turn, warp);
        char* tile = tile_of(kTileBlocks % kWarps == 0 ? turn * kWarps / kTileBlocks : block / kTileBlocks);
        MPK_UNROLL for (int at = 0; at < 2 * kPairs; ++at) {
          Blocks::load_pair(held.fragments[turn][at / 2][at % 2], lane, tile, 0, at / 2,
                            block % kTileBlocks * kBlock, at % 2 * 16);
        }
      }
    });
  }

  template <class Routine, class Scales>
  static MPK_INLINE void multiply(Worker& w, Addresses, int, int, const Weights& held, Local<typename S::X> x,
                                  Scales, Local<float> parts) {
    const u32 thread = thread_id(), lane = thread % 32, warp = thread / 32;
    typename Blocks::Sums sums = {};
    u32 rows[kTurns][1][Blocks::kFragments];
    MPK_UNROLL for (int turn = 0; turn < kTurns; ++turn)
        Blocks::load_rows(rows[turn][0], lane, x.data + block_of(turn, warp) * kBlock, 0);
    MPK_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      if (is_past_end(turn, warp)) break;
      MPK_UNROLL for (int at = 0; at < 2 * kPairs; ++at) {
        float unused[1][4];
        Blocks::multiply_pair(sums, unused, at % kPairs, at / kPairs * 2,
                              held.fragments[turn][at % kPairs][at / kPairs], rows[turn]);
      }
    }
    Blocks::template store_part<S::kColumns>(sums, lane, parts.data + warp * S::kRows * S::kColumns);
    w.sync();
  }

 private:
  static MPK_INLINE bool is_past_end(int turn, u32 warp) {
    return (turn + 1) * kWarps > kBlocks && turn * kWarps + warp >= kBlocks;
  }

  static MPK_INLINE u32 block_of(int turn, u32 warp) {
    __builtin_assume(warp < kWarps);
    return is_past_end(turn, warp) ? kBlocks - 1 : turn * kWarps + warp;
  }
};

}  // namespace mpk
