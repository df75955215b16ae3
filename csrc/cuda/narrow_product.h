// A few rows, held in shared memory, times a streamed weight in either layout.
//
// Teams of warps take turns at tiles, and a team's warps at blocks along k. Each warp leaves its own part
// of every sum.
#pragma once

#include "cuda/product_blocks.h"

namespace mpk {

template <class S>
struct Product : ProductBlocks<S, S::kRows, S::kPaddedWidth> {
  using Blocks = ProductBlocks<S, S::kRows, S::kPaddedWidth>;
  using X = typename S::X;
  using Blocks::kBlock, Blocks::kBlocks, Blocks::kTileBlocks, Blocks::kUsesMma;

  // Zeroes x between its depth and the end of its last block.
  static MPK_INLINE void pad(Local<X> x) {
    if constexpr (S::kDepth % kBlock != 0) {
      for (int row = warp_id(); row < S::kRows; row += kWarps) {
        for (int k = S::kDepth + lane_id(); k < kBlocks * kBlock; k += 32) x.data[row * S::kXPitch + k] = X{};
      }
    }
  }

  template <class Routine, class Scales>
  static MPK_INLINE void multiply(Worker& w, Addresses addresses, int task, int round, Local<X> x,
                                  Scales scales, Local<float> parts) {
    constexpr int kTeams = S::kTeams, kTeamWarps = kWarps / kTeams;
    constexpr bool kIsEven = kTileBlocks % kTeamWarps == 0 && kBlocks % kTileBlocks == 0;
    const u32 thread = thread_id(), lane = thread % 32, warp = thread / 32;
    const auto spilled = Blocks::template spills_of<Routine>(w, addresses, task, round);
    typename Blocks::Sums sums = {};
    ring::consume_in_turns<kTeams>(w, Blocks::kTiles, warp / kTeamWarps, [&](int number, char* tile) {
      const auto opened = Blocks::open(lane, tile, 0);
      // With many float sums, one block hides its own latency, and more would spill. A lossless block is too
      // much code to repeat.
#pragma unroll(S::kIsLossless || (!kUsesMma && Blocks::kGroups * S::kRows > 8) ? 1 : kTileBlocks)
      for (int turn = 0; turn < kTileBlocks; turn += kTeamWarps) {
        const int block = turn + warp % kTeamWarps, k = (number * kTileBlocks + block) * kBlock;
        if (!kIsEven && (block >= kTileBlocks || k >= S::kDepth)) break;
        const auto scale = [&](int group, int at) {
          return S::scale(scales, round, Blocks::column_of(group, lane), k + at);
        };
        Blocks::template multiply_block<Routine>(sums, lane, x.data + k, tile, opened, 0, block * kBlock,
                                                 scale, spilled);
      }
    });
    if (round > 0) w.sync();  // the last round's epilogue reads the same parts
    Blocks::template store_part<S::kColumns>(sums, lane, parts.data + warp * S::kRows * S::kColumns);
    w.sync();
  }
};

}  // namespace mpk
