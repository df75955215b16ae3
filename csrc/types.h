// Element types, and their conversions to and from the types that arithmetic is done in.
#pragma once

#ifdef __CUDACC__
#define MPK_INLINE __device__ __forceinline__
#define MPK_OUTLINE static __device__ __noinline__
#define MPK_UNROLL _Pragma("unroll")
#define MPK_ROLLED _Pragma("unroll 1")
#else
// The C header alone. libstdc++ would add <cmath>, which takes as long to parse as a small step to compile.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#define MPK_INLINE inline __attribute__((always_inline))
#define MPK_OUTLINE inline
#define MPK_UNROLL
#define MPK_ROLLED
#endif

namespace mpk {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// Narrow floats exist only in memory. `widen` makes a float of one, and `narrow` the reverse.
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct f8e4m3 {
  u8 bits;
};
struct f8e5m2 {
  u8 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class To, class From>
MPK_INLINE To bitcast(From from) {
  static_assert(sizeof(To) == sizeof(From));
#ifdef __CUDACC__
  union {
    From from;
    To to;
  } both{from};
  return both.to;
#else
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
#endif
}

// A float format with kMantissa bits and the given bias. Magnitudes from kOverflow up are not finite.
template <int kBits, int kMantissa, int kBias, u32 kOverflow, u32 kNan>
struct SmallFloat {
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr u32 kSign = 1u << (kBits - 1), kRebias = u32(127 - kBias) << 23;
  // Adding this float leaves a subnormal's bits, correctly rounded, at the bottom of the mantissa.
  static constexpr u32 kSubnormalBase = kRebias + (u32(kDropped + 1) << 23);

  static MPK_INLINE float decode(u32 bits) {
    u32 magnitude = bits & (kSign - 1), wide = (magnitude << kDropped) + kRebias;
    if (magnitude >> kMantissa == 0)
      wide = bitcast<u32>(bitcast<float>(kSubnormalBase + magnitude) - bitcast<float>(kSubnormalBase));
    if (magnitude >= kOverflow) wide = magnitude == kOverflow && kOverflow != kNan ? 0x7F800000 : 0x7FC00000;
    return bitcast<float>(wide | (bits & kSign) << (32 - kBits));
  }

  static MPK_INLINE u32 encode(float value) {
    u32 wide = bitcast<u32>(value) & 0x7FFFFFFF, sign = bitcast<u32>(value) >> (32 - kBits) & kSign;
    if (wide > 0x7F800000) return sign | kNan;
    if (wide < kRebias + (1u << 23))
      return sign | (bitcast<u32>(bitcast<float>(wide) + bitcast<float>(kSubnormalBase)) - kSubnormalBase);
    u32 rounded = (wide - kRebias + (1u << (kDropped - 1)) - 1 + (wide >> kDropped & 1)) >> kDropped;
    return sign | (rounded < kOverflow ? rounded : kOverflow);
  }
};
using F16Format = SmallFloat<16, 10, 15, 0x7C00, 0x7E00>;
using E4M3Format = SmallFloat<8, 3, 7, 0x7F, 0x7F>;
using E5M2Format = SmallFloat<8, 2, 15, 0x7C, 0x7E>;

template <class T>
MPK_INLINE T widen(T value) {
  return value;
}
MPK_INLINE float widen(bf16 value) { return bitcast<float>(u32(value.bits) << 16); }
MPK_INLINE float widen(f8e4m3 value) { return E4M3Format::decode(value.bits); }
MPK_INLINE float widen(f8e5m2 value) { return E5M2Format::decode(value.bits); }
MPK_INLINE float widen(f16 value) {
#ifdef __CUDACC__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  return F16Format::decode(value.bits);
#endif
}

// Rounds to nearest, ties to even.
template <class T, class Wide>
MPK_INLINE T narrow(Wide value) {
  if constexpr (kSame<T, bf16> || kSame<T, f16>) {
    u16 bits;
#ifdef __CUDACC__
    if constexpr (kSame<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    if constexpr (kSame<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    u32 wide = bitcast<u32>(value);
    if constexpr (kSame<T, bf16>) bits = value != value ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    if constexpr (kSame<T, f16>) bits = F16Format::encode(value);
#endif
    return T{bits};
  } else if constexpr (kSame<T, f8e4m3>) {
    return T{u8(E4M3Format::encode(value))};
  } else if constexpr (kSame<T, f8e5m2>) {
    return T{u8(E5M2Format::encode(value))};
  } else {
    return value;
  }
}

template <class T>
MPK_INLINE float round_to(float value) {
#ifdef __CUDACC__
  if constexpr (kSame<T, bf16>) {  // a pair converts sooner than one, and its upper half needs no shift
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value), "f"(0.f));
    return bitcast<float>(pair);
  }
#endif
  return widen(narrow<T>(value));
}

}  // namespace mpk
