// Attention's parameters, and what follows from them on any back end.
#pragma once

#include "streams.h"

namespace mpk {

// The cache tiles that one split visits: first, first + stride, and so on, before end.
struct TileRange {
  int first, stride, end;
  bool is_idle;
};

// Each of a task's kMembers attends from its query[kRows, kKeySize], into its sums[kRows, kValueSize + 2]:
// the weighted values, the top score and the sum of shares. A query or weight type of float keeps
// float32's precision.
template <class P>
struct AttentionShape {
  using KeyCode = typename P::KeyCode;
  using ValueCode = typename P::ValueCode;
  using Key = typename KeyCode::Stored;
  using Value = typename ValueCode::Stored;
  using Query = typename P::Query;
  using Weight = typename P::Weight;
  static constexpr int kMembers = P::kMembers, kRows = P::kRows, kQueryPitch = P::kQueryPitch;
  static constexpr int kSlots = P::kSlots, kKeySize = P::kKeySize, kValueSize = P::kValueSize;
  static constexpr bool kKeysAreSlotsLast = P::kKeysAreSlotsLast,
                        kValuesAreSlotsLast = P::kValuesAreSlotsLast;
  // The visible tiles are shared among up to kSplits tasks, unless there are at most kSoloTiles. Or else a
  // task visits every kParts-th, and its readers merge the parts.
  static constexpr int kTileSlots = P::kTileSlots, kSplits = P::kSplits, kSoloTiles = P::kSoloTiles;
  static constexpr int kPitch = kValueSize + 2, kTop = kValueSize, kSum = kValueSize + 1;
  static constexpr int kTiles = (kSlots + kTileSlots - 1) / kTileSlots;

  // The last kTailTiles of a range stand for those of the cache, which hold the rows that the step appends.
  static MPK_INLINE int first_slot(TileRange range, int tile) {
    const bool is_tail = P::kTailTiles && tile >= range.end - P::kTailTiles;
    return (is_tail ? tile + kTiles - range.end : tile) * kTileSlots;
  }

  // A group's last task leads: it always works, and merges the `stride - 1` helpers before it.
  static MPK_INLINE int rank(int task) { return kSplits - 1 - modulo<kSplits>(task); }

  static MPK_INLINE TileRange tiles_of(int task, int first, int end) {
    first = clamp<0, kTiles>(first), end = clamp<0, kTiles>(end);
    if constexpr (P::kParts > 1 || kSplits == 1) return {first, P::kParts, end, false};
    const int working = end - first <= kSoloTiles ? 1 : op_min(kSplits, (end - first) / 2);
    return {first + rank(task), working, end, rank(task) >= working};
  }
};

constexpr int kSliceSize = 64;

// Its keys may go on in a second array, whose query starts at a whole slice.
template <class P>
struct SlicedAttentionShape : AttentionShape<P> {
  static constexpr int kRestSize = P::kRestSize, kRestAt = ceil_div(P::kKeySize, kSliceSize) * kSliceSize;
  static constexpr int kPieceSlots = P::kPieceSlots;
  static constexpr bool kKeysAreValues = P::kKeysAreValues;
};

// The slots of a cache that this step replaces, and their new contents.
template <class IsNew, class New>
struct Patch {
  IsNew is_new;
  New value;
};
struct NoPatch {};

template <class IsNew, class New>
MPK_INLINE Patch<IsNew, New> patch(IsNew is_new, New value) {
  return {is_new, value};
}

MPK_INLINE float minus_infinity() { return bitcast<float>(0xFF800000u); }

// The factor that moves a sum of exponentials from one top score to a higher one. A row that has
// seen only minus infinity has no weight yet.
MPK_INLINE float rescale(float from, float to) {
  const float power = quick_exp(from - to);
  return from == minus_infinity() ? 0.f : power;
}

}  // namespace mpk
