// The other half of a wide product: x comes a slab at a time, and the sums then take the slabs' place.
// The compute warps send for it themselves, so no loader ever waits for another SM.
#pragma once

#include "cuda/ring.h"

namespace mpk {

// `Slab(sums, number).address(first, row, k)` is where a chunk of x lies, in row `first + row` for a constant
// first. kAhead slabs are on their way at once.
template <class S, class Slab, int kAhead>
struct Slabs {
  static constexpr int kGridWarps = S::kRowWarps * S::kColumnWarps, kTurns = kWarps / kGridWarps;
  static constexpr int kPartSize = S::kRowWarps * S::kWarpRows * S::kSumPitch;
  static constexpr int kInTile = ceil_div(S::kTileDepth, S::kSlabDepth);
  static constexpr int kCount = ceil_div(S::kDepth, kInTile* S::kSlabDepth) * kInTile;
  static constexpr bool kIsEven = S::kDepth == kCount * S::kSlabDepth;

  // Where a slab starts along k. Each task begins at another, which is 2% faster than all in step.
  static MPK_INLINE int place(int task, int slab) {
    return (kIsEven && S::kIsKMajor ? u32(slab + task * kInTile) % kCount : slab) * S::kSlabDepth;
  }

  template <class Routine>
  static MPK_INLINE void send_for_first(Worker& w, Addresses addresses, int task, Local<float> sums) {
    const auto x = Routine::operand(w, addresses, task);
    MPK_UNROLL for (int slab = 0; slab < kAhead; ++slab)
        send_for(w, x, task, slab, Slab(sums, slab), thread_id());
  }

  // Past the depth, x is zero. Rows past the last hold junk, whose sums nothing reads.
  template <class Address>
  static MPK_INLINE void send_for(Worker& w, Address x, int task, int slab, Slab to, u32 thread) {
    constexpr int kChunk = kChunkBytes / sizeof(typename S::X), kRowChunks = S::kSlabDepth / kChunk;
    constexpr int kChunks = S::kRows * kRowChunks;
    constexpr bool kWholeRows = kThreads % kRowChunks == 0;
    __builtin_assume(thread < kThreads);
    if (slab < kCount) {
      MPK_UNROLL for (int first = 0; first < kChunks; first += kThreads) {
        if (first + kThreads > kChunks && first + thread >= kChunks) break;
        const u32 first_row = kWholeRows ? first / kRowChunks : 0,
                  row = (kWholeRows ? thread : first + thread) / kRowChunks;
        const u32 at = (kWholeRows ? thread : first + thread) % kRowChunks * kChunk;
        const int k = place(task, slab) + at;
        const bool is_real = kIsEven || k < S::kDepth;
        ptx::copy_async(to.address(first_row, row, at), x(w, first_row + row, is_real ? k : 0), is_real);
      }
    }
    ptx::end_group_of_copies();
  }

  // Into the first, always in the same order.
  static MPK_INLINE void add_parts(Worker& w, Local<float> sums) {
    if constexpr (kTurns > 1) {
      constexpr int kRowVectors = S::kColumns / 4;
      MPK_UNROLL for (int first = 0; first < S::kRows * kRowVectors; first += kThreads) {
        const u32 at = first + thread_id();
        if (at >= S::kRows * kRowVectors) break;
        float4* own =
            reinterpret_cast<float4*>(sums.data + at / kRowVectors * S::kSumPitch) + at % kRowVectors;
        float4 total = *own;
        MPK_UNROLL for (int part = 1; part < kTurns; ++part) {
          const float4 more = own[part * kPartSize / 4];
          total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
        }
        *own = total;
      }
      w.sync();
    }
  }
};

}  // namespace mpk
