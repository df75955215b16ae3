// Some slots of a KV cache in the ring. They lie as in memory, and are addressed by slot and feature.
#pragma once

#include "cuda/ring.h"

namespace mpk {

template <class T, int kSlots, int kFeatures, bool kIsSlotsLast>
struct CacheTile {
  using Rows = Tile<T, kIsSlotsLast ? kFeatures : kSlots, kIsSlotsLast ? kSlots : kFeatures>;
  static constexpr int kChunk = Rows::kChunk, kBytes = Rows::kBytes;

  char* data;

  // Of feature `feature + step`, as in `Tile::address`. The step is a multiple of eight.
  MPK_INLINE u32 address(u32 slot, u32 feature, u32 step = 0) const {
    return kIsSlotsLast ? Rows{data}.from_row(step).address(feature, slot)
                        : Rows{data}.address(slot, feature, step);
  }

  // Neighbouring features of one slot.
  template <int kLanes>
  MPK_INLINE Pack<T, kLanes> get(u32 slot, u32 feature, u32 step = 0) const {
    if constexpr (kIsSlotsLast) {
      Pack<T, kLanes> features;
      MPK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const u32 bits = Rows{data}.from_row(step).template get<1>(feature + lane, slot).words[0];
        features.words[lane * sizeof(T) / 4] |= bits << lane * sizeof(T) % 4 * 8;
      }
      return features;
    } else {
      return Rows{data}.template get<kLanes>(slot, feature, step);
    }
  }

  // Four matrices of 8 slots by a chunk of features, from `first_slot` on. Each lane names a row of one.
  template <bool kTransposed>
  MPK_INLINE void load_matrices(u32 (&to)[4], u32 first_slot, u32 slot, u32 feature, u32 step) const {
    if constexpr (kIsSlotsLast) {
      static_assert(sizeof(T) == 2);
      const u32 row = Rows{data}.from_row(step).address(feature + slot % 8, first_slot + slot / 8 * 8);
      ptx::load_matrices<!kTransposed>(to, row);
    } else {
      ptx::load_matrices<kTransposed>(to, Rows{data}.from_row(first_slot).address(slot, feature, step));
    }
  }

  // Starts to copy so many slots from `source(slot, feature)`; the rest become zeros.
  template <class Source>
  MPK_INLINE void fill(u32 loader, int slots, Source source) const {
    if constexpr (kIsSlotsLast) {
      Rows{data}.fill(loader, kFeatures, slots, [&](int feature, int slot) { return source(slot, feature); });
    } else {
      Rows{data}.fill(loader, slots, kFeatures, source);
    }
  }
};

}  // namespace mpk
