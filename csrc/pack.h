// The four kinds of array, and vectors of their elements as they lie in memory.
#pragma once

#include "scalar.h"

namespace mpk {

// A mailbox starts as all ones. Floats spare that NaN as "unwritten". Any other element is cut into
// pieces of at most 32 bits, each in a word twice as wide or more, whose top bit is then never set.
template <class T>
constexpr bool kHasSpareNan = kSame<T, float> || kSame<T, bf16> || kSame<T, f16>;

template <class T, int kLanes, bool kIsMail = false>
struct Pack {
  static constexpr bool kIsFlagged = kIsMail && !kHasSpareNan<T>;
  static constexpr int kCellBytes = !kIsFlagged ? sizeof(T) : sizeof(T) < 4 ? 4 : 2 * sizeof(T);
  static constexpr int kBytes = kLanes * kCellBytes, kWords = (kBytes + 3) / 4;
  static constexpr u32 kMask = sizeof(T) < 4 ? (1u << 8 * (sizeof(T) % 4)) - 1 : ~0u;
  static constexpr int kHighWord = kIsFlagged ? 2 : 1;

  u32 words[kWords] = {};

  MPK_INLINE auto operator[](int lane) const {
    const int word = lane * kCellBytes / 4, shift = lane * kCellBytes % 4 * 8;
    if constexpr (kSame<T, bf16>) {
      return bitcast<float>(shift ? words[word] & 0xFFFF0000 : words[word] << 16);
    } else if constexpr (kSame<T, bool>) {
      return (words[word] >> shift & kMask) != 0;
    } else if constexpr (sizeof(T) == 1) {
      return widen(bitcast<T>(u8(words[word] >> shift)));
    } else if constexpr (sizeof(T) == 2) {
      return widen(bitcast<T>(u16(words[word] >> shift)));
    } else if constexpr (sizeof(T) == 4) {
      return bitcast<T>(words[word]);
    } else {
      return bitcast<T>(u64(words[word + kHighWord]) << 32 | words[word]);
    }
  }

  // An element as it is stored, with whatever follows it in its word above.
  MPK_INLINE Word<T> bits(int lane) const {
    const int word = lane * kCellBytes / 4;
    if constexpr (sizeof(T) == 8) {
      return u64(words[word + kHighWord]) << 32 | words[word];
    } else {
      return words[word] >> lane * kCellBytes % 4 * 8;
    }
  }

  // Each lane may be set once. An integer gives a float's very bits.
  template <class Wide>
  MPK_INLINE void set(int lane, Wide value) {
    const int word = lane * kCellBytes / 4, shift = lane * kCellBytes % 4 * 8;
    T exact;
    if constexpr (kIsFloat<decltype(widen(exact))> && !kIsFloat<Wide>) {
      exact = bitcast<T>(value);
    } else {
      exact = narrow<T>(value);
    }
    u32 bits;
    if constexpr (sizeof(T) == 1) bits = bitcast<u8>(exact);
    if constexpr (sizeof(T) == 2) bits = bitcast<u16>(exact);
    if constexpr (sizeof(T) == 4) bits = bitcast<u32>(exact);
    if constexpr (sizeof(T) == 8)
      bits = bitcast<u64>(exact), words[word + kHighWord] = bitcast<u64>(exact) >> 32;
    // `narrow` never gives all ones, so only a float needs this.
    if constexpr (kIsMail && kSame<T, float>) bits = bits == ~0u ? ~0u >> 1 : bits;
    words[word] |= bits << shift;
  }

  MPK_INLINE bool has_unwritten() const {
    bool found = false;
    MPK_UNROLL for (int word = 0; word < kWords; ++word) {
      if constexpr (kIsFlagged) {
        found |= (sizeof(T) < 4 || word % 2) && i32(words[word]) < 0;
      } else if constexpr (sizeof(T) == 2) {
        found |= (words[word] >= 0xFFFF0000) | (words[word] << 16 == 0xFFFF0000);
      } else {
        found |= words[word] == ~0u;
      }
    }
    return found;
  }
};

enum class Space { kArgument, kResult, kMailbox, kLocal };

template <class T, Space kSpace>
struct Array {
  template <int kLanes>
  using Vector = Pack<T, kLanes, kSpace == Space::kMailbox>;

  T* data;

  template <class Index>
  MPK_INLINE char* address(Index index) const {
    return reinterpret_cast<char*>(data) + i64(index) * Vector<1>::kCellBytes;
  }
};

template <class T>
using Argument = Array<T, Space::kArgument>;
template <class T>
using Result = Array<T, Space::kResult>;
template <class T>
using Mailbox = Array<T, Space::kMailbox>;
template <class T>
using Local = Array<T, Space::kLocal>;

template <int kLanes, class T, Space kSpace>
MPK_INLINE Pack<T, kLanes, kSpace == Space::kMailbox> pack_for(Array<T, kSpace>) {
  return {};
}

}  // namespace mpk
