// Turns quantised numbers into the narrow floats that tensor cores take, exactly and two at a time.
#pragma once

#include "cuda/memory.h"
#include "product_shape.h"

namespace mpk {

// A lane's part of 16 rows by 16 along k, for tensor cores: pairs from two rows, then the same eight further
// on.
template <class X>
struct Fragment {
  u32 words[4];
};

// Constants of the format X, in both halves of a word.
template <class X>
struct Pairs {
  static constexpr int kMantissa = kSame<X, bf16> ? 7 : 10, kBias = kSame<X, bf16> ? 127 : 15;
  // From this integer up to its double, a float's last bit is worth one.
  static constexpr int kBase = 1 << kMantissa;

  static MPK_INLINE constexpr u32 both(u32 half) { return half * 0x10001; }

  // `value * 2^exponent`, which X must hold.
  static MPK_INLINE constexpr u32 of(int value, int exponent = 0) {
    if (value == 0) return 0;
    const u32 magnitude = value < 0 ? -value : value;
    int top = 0;
    while (magnitude >> (top + 1)) ++top;
    const u32 fraction = (magnitude << kMantissa >> top) - kBase;
    return both((value < 0) << 15 | (kBias + top + exponent) << kMantissa | fraction);
  }

  template <int kValue>
  static MPK_INLINE u32 plus(u32 pair) {
    constexpr u32 kOne = of(1), kAdded = of(kValue);
    return kValue == 0 ? pair : ptx::fma_pairs<X>(pair, kOne, kAdded);
  }
};

// The byte at place `at` of each half of a word, with its sign repeated above it.
MPK_INLINE u32 extend_signs(u32 word, int at) {
  return ptx::permute_with_signs(word, at == 0 ? 0xA280 : 0xB391);
}

template <class C>
constexpr bool kIsE4M3 = C::kCoding == Coding::kE4M3 || C::kCoding == Coding::kE4M3AsHalf;

// Each half holds a byte, with its sign extended.
template <class C, class X>
MPK_INLINE u32 decode_e4m3(u32 extended) {
  using P = Pairs<X>;
  constexpr int kShift = P::kMantissa - 3;
  constexpr bool kIsAsHalf = C::kCoding == Coding::kE4M3AsHalf;
  constexpr u32 kRebias = P::of(1, P::kBias - (kIsAsHalf ? 15 : 7)), kNegativeZero = P::both(0x8000);
  const u32 moved = extended << kShift & P::both(0x8000 | 0x7F << kShift);
  const u32 value = kIsAsHalf && kSame<X, f16> ? moved : ptx::fma_pairs<X>(moved, kRebias, kNegativeZero);
  if constexpr (kIsAsHalf) return value;
  // The format's NaN reads as 480 so far, and its largest number as 448. Only the first overflows here.
  constexpr u32 kProbe = P::of(9, P::kBias - 11);
  return ptx::fma_pairs<X>(ptx::fma_pairs<X>(value, kProbe, kNegativeZero), 0, value);
}

// The number at place `at` of each half of a word, counted in the order that the code gives them.
template <class C, class X>
MPK_INLINE u32 decode_pair(u32 word, int at) {
  using P = Pairs<X>;
  constexpr u32 kBase = P::of(P::kBase), kNegativeZero = P::both(0x8000);
  if constexpr (C::kCoding == Coding::kVerbatim) {
    return word;
  } else if constexpr (kIsE4M3<C>) {
    return decode_e4m3<C, X>(extend_signs(word, at));
  } else if constexpr (C::kCoding == Coding::kE2M1) {
    const int place = at ^ C::kIsSwapped;
    u32 moved;
    if constexpr (kSame<X, bf16>) {  // one product puts a copy under the sign, and one under the exponent
      const u32 nibbles = word >> place / 2 * 8 & P::both(0xF << place % 2 * 4);
      moved = nibbles * (0x1040 >> place % 2 * 4) & P::both(0x81C0);
    } else {
      const u32 high = word << (12 - 4 * place);
      moved = ptx::mask_and_flip(high, kNegativeZero, high >> 3 & P::both(0x0E00));
    }
    constexpr u32 kRebias = P::of(1, P::kBias - 1);
    return ptx::fma_pairs<X>(moved, kRebias, kNegativeZero);
  } else if constexpr (C::kBits == 8 && kSame<X, bf16>) {
    // A byte is a bit too wide for the mantissa. Its top bit instead doubles the base that is taken away.
    const u32 byte = word >> 8 * at;
    constexpr u32 kMinusBase = (kBase | kNegativeZero) ^ P::both(C::kFlip ^ 0x80);
    const u32 low = ptx::mask_and_flip(byte, P::both(0x7F), kBase);
    constexpr u32 kOne = P::of(1);
    const u32 centred = ptx::fma_pairs<X>(low, kOne, ptx::mask_and_flip(byte, P::both(0x80), kMinusBase));
    return P::template plus<C::kOffset + 128>(centred);
  } else {
    constexpr int kBits = C::kBits;
    const u32 field = word >> kBits * (at ^ C::kIsSwapped);
    const u32 raised = ptx::mask_and_flip(field, P::both((1 << kBits) - 1), kBase | P::both(C::kFlip));
    return P::template plus<C::kOffset - P::kBase>(raised);
  }
}

// The same for integer nibbles, each plus kRaised<C>. That saves an addition for one who can take it from a
// sum. At the top of the mantissa, they cost that sum only two bits.
template <class C>
constexpr int kRaised = 16 - C::kOffset;

template <class C, class X>
MPK_INLINE u32 decode_raised_pair(u32 word, int at) {
  using P = Pairs<X>;
  constexpr int kTop = P::kMantissa - 4;
  constexpr u32 kSixteen = P::of(16);
  const int shift = kTop - 4 * (at ^ C::kIsSwapped);
  const u32 moved = shift >= 0 ? word << shift : word >> -shift;
  return ptx::mask_and_flip(moved, P::both(0xF << kTop), kSixteen | P::both(C::kFlip << kTop));
}

// A column's zero point, and its scale unless that follows the sum, for its decoded weights two at a time.
// The zero point is whole, and comes before the scale.
template <class S>
struct ColumnScale {
  using X = typename S::X;

  float factor;
  u32 factors, offsets;

  ColumnScale() = default;
  MPK_INLINE ColumnScale(typename S::Scale scale)
      : factor(scale.factor),
        factors(ptx::narrow_pair<X>({factor, factor})),
        offsets(ptx::narrow_pair<X>({-scale.zero, -scale.zero})) {}

  MPK_INLINE u32 applied(u32 pair) const {
    constexpr u32 kOnes = Pairs<X>::of(1);
    if constexpr (S::kHasZeros) pair = ptx::fma_pairs<X>(pair, kOnes, offsets);
    return S::kScalesWeights ? ptx::fma_pairs<X>(pair, factors, Pairs<X>::both(0x8000)) : pair;
  }
};

// Two floats as kTerms pairs in X: rounded to one, or cut into three that add up to them.
template <class X, int kTerms>
MPK_INLINE u32 term_of(float2 two, int term) {
  if constexpr (kTerms == 1) return ptx::narrow_pair<X>(two);
  const auto rest = [](float left, float whole) {
    // A trace of the whole keeps it from zero, which would make a NaN of an infinite x.
    return fmaf(whole, 0x1p-60f, left - bitcast<float>(bitcast<u32>(left) & 0xFFFF0000));
  };
  const float2 second{rest(two.x, two.x), rest(two.y, two.y)},
      third{rest(second.x, two.x), rest(second.y, two.y)};
  const float2 own = term == 0 ? two : term == 1 ? second : third;
  return __byte_perm(bitcast<u32>(own.x), bitcast<u32>(own.y), 0x7632);
}

// The byte from bit kShift on of four entries of S's table.
template <class S, int kFirst, int kShift, int kCount = 4>
constexpr u32 kTableBytes =
    (S::kTable.entries[kFirst] >> kShift & 255) | kTableBytes<S, kFirst + 1, kShift, kCount - 1> << 8;
template <class S, int kFirst, int kShift>
constexpr u32 kTableBytes<S, kFirst, kShift, 0> = 0;

// That byte of the entries for four nibbles. A permutation chooses among eight, and a third between two such.
template <class S, int kShift>
MPK_INLINE u32 look_up_bytes(u32 nibbles) {
  const u32 first = __byte_perm(kTableBytes<S, 0, kShift>, kTableBytes<S, 4, kShift>, nibbles & 0x7777);
  const u32 second = __byte_perm(kTableBytes<S, 8, kShift>, kTableBytes<S, 12, kShift>, nibbles & 0x7777);
  return __byte_perm(first, second, 0x3210 | (nibbles >> 1 & 0x4444));
}

// As `decode_pair`, for a table. Two places share all but the last step.
template <class S>
MPK_INLINE u32 look_up_pair(u32 word, int at) {
  const int place = at ^ S::WeightCode::kIsSwapped;
  const u32 nibbles = __byte_perm(word, 0, place < 2 ? 0x20 : 0x31);
  return __byte_perm(look_up_bytes<S, 0>(nibbles), look_up_bytes<S, 8>(nibbles), place % 2 ? 0x7351 : 0x6240);
}

// The other operand's elements to match a word whose fields, kPerHalf to a half, hold its parts in kOrder.
template <int kPerHalf, u32 kOrder = 0x76543210, class X>
MPK_INLINE void load_matching(u32* to, const X* from) {
  const auto pack = load_plain<Pack<X, 2 * kPerHalf>>(reinterpret_cast<const char*>(from));
  MPK_UNROLL for (int at = 0; at < kPerHalf; ++at) {
    const int first = kOrder >> 4 * at & 7, second = kOrder >> 4 * (kPerHalf + at) & 7;
    const u32 low = pack.words[first / 2], high = pack.words[second / 2];
    to[at] = kPerHalf == 1
                 ? low
                 : __byte_perm(low, high, (first % 2 ? 0x32 : 0x10) | (second % 2 ? 0x7600 : 0x5400));
  }
}

}  // namespace mpk
