// Up to 64 rows times a streamed weight. The loaders bring the weight through the ring, as for a few rows.
// The compute warps bring x themselves, a slab at a time, so no loader ever waits for another SM.
#pragma once

#include "cuda/product_blocks.h"

namespace mpk {

template <class S>
struct WideProduct : ProductBlocks<S, S::kWarpRows, S::kPaddedWidth / S::kColumnWarps> {
  static constexpr int kWarpWidth = S::kPaddedWidth / S::kColumnWarps;
  using Blocks = ProductBlocks<S, S::kWarpRows, kWarpWidth>;
  using X = typename S::X;

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    Blocks::template stream<Routine>(w, addresses, task, place(task, 0));
  }

  // Sends for the first slabs, which then travel during the prologue.
  template <class Routine>
  static MPK_INLINE void begin(Worker& w, Addresses addresses, int task, Local<float> sums) {
    const auto x = Routine::operand(w, addresses, task);
    MPK_UNROLL for (int slab = 0; slab < S::kSlabs - 1; ++slab)
        send_for(w, x, task, slab, buffer(sums, slab));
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
    const u32 turn = warp / kGridWarps;
    const auto spilled = Blocks::template spills_of<Routine>(w, addresses, task, round);
    typename Blocks::Sums own = {};
    int now = 0, free = S::kSlabs - 1;
    MPK_ROLLED for (int slab = 0; slab < kSlabCount; ++slab) {
      ptx::wait_for_groups<S::kSlabs - 2>();
      w.sync();
      send_for(w, x, task, slab + S::kSlabs - 1, buffer(sums, free));
      const X* rows = buffer(sums, now) + first_row * S::kXPitch;
      MPK_ROLLED for (int at = 0; at < S::kSlabDepth; at += S::kTileDepth) {
        const int first_k = place(task, slab) + at;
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
    float* part = sums.data + turn * kPartSize + first_row * S::kSumPitch + slice * kWarpWidth;
    Blocks::template store_part<S::kSumPitch>(own, lane, part);
    w.sync();
    if constexpr (kTurns > 1) {
      add_parts(sums);
      w.sync();
    }
  }

 private:
  static constexpr int kGridWarps = S::kRowWarps * S::kColumnWarps, kTurns = kWarps / kGridWarps;
  static constexpr int kHeldRows = S::kRowWarps * S::kWarpRows, kPartSize = kHeldRows * S::kSumPitch;
  static constexpr int kSlabCount = ceil_div(S::kDepth, S::kSlabDepth);
  static constexpr bool kIsEven = S::kDepth % S::kSlabDepth == 0;
  static constexpr int kChunk = kChunkBytes / sizeof(X), kRowChunks = S::kSlabDepth / kChunk;

  // Where a slab starts along k. Each task begins at another, which is 2% faster than all in step.
  static MPK_INLINE int place(int task, int slab) {
    return (kIsEven && S::kIsKMajor ? u32(slab + task) % kSlabCount : slab) * S::kSlabDepth;
  }

  static MPK_INLINE X* buffer(Local<float> sums, int number) {
    return reinterpret_cast<X*>(sums.data) + number * kHeldRows * S::kXPitch;
  }

  // Past the depth, x is zero. Rows past the last hold junk, whose sums nothing reads.
  template <class Address>
  static MPK_INLINE void send_for(Worker& w, Address x, int task, int slab, X* to) {
    constexpr int kCount = S::kRows * kRowChunks;
    constexpr bool kWholeRows = kThreads % kRowChunks == 0;
    const u32 thread = thread_id();
    __builtin_assume(thread < kThreads);
    if (slab < kSlabCount) {
      MPK_UNROLL for (int first = 0; first < kCount; first += kThreads) {
        if (first + kThreads > kCount && first + thread >= kCount) break;
        const u32 row = kWholeRows ? first / kRowChunks + thread / kRowChunks : (first + thread) / kRowChunks;
        const u32 at = (kWholeRows ? thread : first + thread) % kRowChunks * kChunk;
        const int k = place(task, slab) + at;
        const bool is_real = kIsEven || k < S::kDepth;
        ptx::copy_async(ptx::shared_address(to + row * S::kXPitch + at), x(w, row, is_real ? k : 0), is_real);
      }
    }
    ptx::end_group_of_copies();
  }

  // Into the first, always in the same order.
  static MPK_INLINE void add_parts(Local<float> sums) {
    constexpr int kRowVectors = S::kColumns / 4;
    MPK_UNROLL for (int first = 0; first < S::kRows * kRowVectors; first += kThreads) {
      const u32 at = first + thread_id();
      if (at >= S::kRows * kRowVectors) break;
      float4* own = reinterpret_cast<float4*>(sums.data + at / kRowVectors * S::kSumPitch) + at % kRowVectors;
      float4 total = *own;
      MPK_UNROLL for (int part = 1; part < kTurns; ++part) {
        const float4 more = own[part * kPartSize / 4];
        total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
      }
      *own = total;
    }
  }
};

}  // namespace mpk
