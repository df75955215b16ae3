// How a streamed operand lies in memory.
#pragma once

#include "indexing.h"
#include "pack.h"

namespace mpk {

constexpr int kChunkBytes = 16;  // addresses are given for chunks, which are contiguous and aligned

// kE4M3AsHalf is a float8_e4m3's fields read as a float16's, which gives a 256th of it, and no NaN.
enum class Coding { kVerbatim, kInteger, kE2M1, kE4M3, kE4M3AsHalf, kTable, kOther };

// The bits of the narrow float that each nibble stands for.
struct NibbleTable {
  u16 entries[16];
};

// How a stored element holds its `parts` numbers, for tensor cores; float arithmetic uses the routine's
// own decoding. An integer is `(its bits ^ flip) + offset`, and the low nibble is first unless swapped.
template <class T, Coding coding, int parts = 1, int flip = 0, int offset = 0, bool swapped = false>
struct Code {
  using Stored = T;
  static constexpr Coding kCoding = coding;
  static constexpr int kParts = parts, kFlip = flip, kOffset = offset;
  static constexpr int kBits = 8 * sizeof(T) / parts;  // of each number
  static constexpr bool kIsSwapped = swapped;
};

}  // namespace mpk
