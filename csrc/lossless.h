// The format of jax_mpk.pack, which docs/lossless.md describes. Words hold one weight, or two side by side.
#pragma once

#include "scalar.h"

namespace mpk::lossless {

constexpr int kSide = 16, kPlaneWords = 64, kBlockWords = 3 * kPlaneWords;

// The short floats of a block's quadrant: its top left, bottom left, top right or bottom right.
MPK_INLINE constexpr u32 quadrant(int number, u32 a, u32 b, u32 c) {
  if (number < 3) return (number == 0 ? a : number == 1 ? b : c) & 0x87FF87FF;
  return (a >> 4 & 0x07800780) | (b >> 8 & 0x00780078) | (c >> 12 & 0x00070007) | (c << 4 & 0x80008000);
}

// One short float times its two scales, in integers.
MPK_INLINE constexpr u32 scaled(u32 bits, u32 row_scale, u32 column_scale) {
  return bits & 0x780 ? bits + row_scale + column_scale - (2 * 127 << 7) : bits;
}

// A block's escapes are up to two halves of a word, the low one first, or else where the block is spilled.
MPK_INLINE constexpr bool is_spilled(u32 escapes) { return escapes && !(escapes & 255); }
MPK_INLINE constexpr u32 slot_of(u32 escapes) { return (escapes >> 8) - 1; }
MPK_INLINE constexpr u32 place_of(u32 escape) { return escape >> 8 & 255; }
MPK_INLINE constexpr u32 flip_of(u32 escape) { return (escape & 255) << 7; }

}  // namespace mpk::lossless

namespace mpk {

template <class Bits>
MPK_INLINE Bits op_unpacked(u32 a, u32 b, u32 c, u32 escapes, u32 row_scale, u32 column_scale, u32 spilled,
                            u32 row, u32 column) {
  using namespace lossless;
  const u32 place = row % kSide * kSide + column % kSide;
  const auto flip = [=](u32 escape) { return place_of(escape) == place ? flip_of(escape) : 0; };
  const u32 bits = scaled(quadrant(row / 8 % 2 + column / 8 % 2 * 2, a, b, c), row_scale, column_scale);
  return is_spilled(escapes) ? spilled : bits ^ flip(escapes) ^ flip(escapes >> 16);
}

}  // namespace mpk
