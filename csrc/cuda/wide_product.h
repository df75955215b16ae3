// Up to 64 rows times a streamed weight, with each warp loading both of its operands into registers.
#pragma once

#include "cuda/product_blocks.h"
#include "cuda/slabs.h"

namespace mpk {

// x in padded rows.
template <class S>
struct PaddedSlab {
  typename S::X* data;

  MPK_INLINE PaddedSlab(Local<float> sums, int number)
      : data(reinterpret_cast<typename S::X*>(sums.data) +
             number * (S::kRowWarps * S::kWarpRows) * S::kXPitch) {}

  MPK_INLINE u32 address(u32 first, u32 row, u32 k) const {
    return ptx::shared_address(data + (first + row) * S::kXPitch + k);
  }
};

template <class S>
struct WideProduct : ProductBlocks<S, S::kWarpRows, S::kPaddedWidth / S::kColumnWarps> {
  static constexpr int kWarpWidth = S::kPaddedWidth / S::kColumnWarps;
  using Blocks = ProductBlocks<S, S::kWarpRows, kWarpWidth>;
  using X = typename S::X;
  using Slab = PaddedSlab<S>;
  using Operand = Slabs<S, Slab, S::kSlabs - 1>;
  static constexpr int kTurns = Operand::kTurns;
  static constexpr bool kIsEven = Operand::kIsEven;

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    Blocks::template stream<Routine>(w, addresses, task, Operand::place(task, 0));
  }

  // Sends for the first slabs, which then travel during the prologue.
  template <class Routine>
  static MPK_INLINE void begin(Worker& w, Addresses addresses, int task, Local<float> sums) {
    Operand::template send_for_first<Routine>(w, addresses, task, sums);
  }

  template <class Routine, class Scales>
  static MPK_INLINE void multiply(Worker& w, Addresses addresses, int task, int round, Scales scales,
                                  Local<float> sums) {
    if (round > 0) {
      w.sync();  // the last round's epilogue reads the sums
      begin<Routine>(w, addresses, task, sums);
    }
    const auto x = Routine::operand(w, addresses, task);
    const u32 thread = thread_id(), lane = thread % 32, warp = thread / 32;
    const u32 slice = warp % S::kColumnWarps,
              first_row = warp / S::kColumnWarps % S::kRowWarps * S::kWarpRows;
    const u32 turn = warp / Operand::kGridWarps;
    const auto spilled = Blocks::template spills_of<Routine>(w, addresses, task, round);
    typename Blocks::Sums own = {};
    int now = 0, free = S::kSlabs - 1;
    MPK_ROLLED for (int slab = 0; slab < Operand::kCount; ++slab) {
      ptx::wait_for_groups<S::kSlabs - 2>();
      w.sync();
      Operand::send_for(w, x, task, slab + S::kSlabs - 1, Slab(sums, free), thread_id());
      const X* rows = Slab(sums, now).data + first_row * S::kXPitch;
      MPK_ROLLED for (int at = 0; at < S::kSlabDepth; at += S::kTileDepth) {
        const int first_k = Operand::place(task, slab) + at;
        if (!kIsEven && first_k >= S::kDepth) break;
        ring::consume(w, [&](char* tile) {
          const auto opened = Blocks::open(lane, tile, slice);
#pragma unroll(S::kIsLossless ? 1 : S::kTileDepth)
          for (int step = 0; step < S::kTileDepth; step += kTurns * S::kBlock) {
            const int k = step + turn * S::kBlock;
            if (!kIsEven && first_k + k >= S::kDepth) break;
            const auto scale = [&](int group, int within) {
              const int column = slice * kWarpWidth + Blocks::column_of(group, lane);
              return S::scale(scales, round, column, first_k + k + within);
            };
            Blocks::template multiply_block<Routine>(own, lane, rows + at + k, tile, opened, slice, k, scale,
                                                     spilled);
          }
        });
      }
      free = now, now = now + 1 == S::kSlabs ? 0 : now + 1;
    }
    w.sync();
    float* part = sums.data + turn * Operand::kPartSize + first_row * S::kSumPitch + slice * kWarpWidth;
    Blocks::template store_part<S::kSumPitch>(own, lane, part);
    w.sync();
    Operand::add_parts(w, sums);
  }
};

}  // namespace mpk
