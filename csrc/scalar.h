// The scalar operations of the tensor IR, with XLA's semantics. Generated code calls nothing else on a value.
#pragma once

#include "types.h"

namespace mpk {

template <class T>
constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr int kBitsIn = 8 * sizeof(T);

template <bool kWide>
struct WordOf {
  using Unsigned = u32;
  using Signed = i32;
};
template <>
struct WordOf<true> {
  using Unsigned = u64;
  using Signed = i64;
};
// Integer arithmetic is done in this type, where it wraps and is never promoted to a signed one.
template <class T>
using Word = typename WordOf<sizeof(T) == 8>::Unsigned;

// An integer's bits, with zeros above them.
template <class T>
MPK_INLINE Word<T> bits_of(T x) {
  return Word<T>(x) & (~Word<T>(0) >> (kBitsIn<Word<T>> - kBitsIn<T>));
}

// Arithmetic. On bools, a sum is "or" and a product is "and".

#define MPK_WRAPPING(name, symbol)                        \
  template <class T>                                      \
  MPK_INLINE T name(T a, T b) {                           \
    if constexpr (kIsFloat<T>) {                          \
      return a symbol b;                                  \
    } else {                                              \
      const Word<T> exact = Word<T>(a) symbol Word<T>(b); \
      return T(exact);                                    \
    }                                                     \
  }
MPK_WRAPPING(op_add, +)
MPK_WRAPPING(op_sub, -)
MPK_WRAPPING(op_mul, *)
#undef MPK_WRAPPING

template <class T>
MPK_INLINE T op_neg(T x) {
  if constexpr (kIsFloat<T>) {
    return -x;
  } else {
    return op_sub(T(0), x);
  }
}

// An integer divided by zero has every bit set, and the lowest divided by -1 is itself.
template <class T>
MPK_INLINE T op_div(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return a / b;
  } else {
    return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? op_neg(a) : T(a / b);
  }
}

#ifdef __CUDACC__
// A true division branches, which holds up all the work around it. One correction rounds as well.
MPK_INLINE float op_div(float a, float b) {
  float estimate, inverse;
  asm("div.full.f32 %0, %1, %2;" : "=f"(estimate) : "f"(a), "f"(b));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  const float correction = fmaf(-estimate, b, a) * inverse;
  return fabsf(correction) < fabsf(estimate) ? estimate + correction : estimate;
}
#endif

template <class T>
MPK_INLINE T op_rem(T a, T b) {
  return b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

// A NaN in either operand is the result.
template <class T>
MPK_INLINE T op_max(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
MPK_INLINE T op_select(bool condition, T a, T b) {
  return condition ? a : b;
}

template <class T>
MPK_INLINE T op_min(T a, T b) {
  return a < b || a != a ? a : b;
}
#ifdef __CUDACC__
MPK_INLINE float op_max(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}
MPK_INLINE float op_min(float a, float b) {
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
}
#endif

template <class T>
MPK_INLINE T op_abs(T x) {
  if constexpr (kIsSigned<T>) {
    return x < 0 ? op_neg(x) : x;
  } else {
    return x;
  }
}

// Zeros and NaNs are their own sign.
template <class T>
MPK_INLINE T op_sign(T x) {
  if constexpr (kIsSigned<T>) {
    return x > 0 ? T(1) : x < 0 ? T(-1) : x;
  } else {
    return T(x != 0);
  }
}

// Comparisons and bits.

#define MPK_BINARY(Result, name, symbol) \
  template <class T>                     \
  MPK_INLINE Result name(T a, T b) {     \
    return Result(a symbol b);           \
  }
MPK_BINARY(bool, op_eq, ==)
MPK_BINARY(bool, op_ne, !=)
MPK_BINARY(bool, op_lt, <)
MPK_BINARY(bool, op_le, <=)
MPK_BINARY(T, op_and, &)
MPK_BINARY(T, op_or, |)
MPK_BINARY(T, op_xor, ^)
#undef MPK_BINARY

template <class T>
MPK_INLINE T op_not(T x) {
  return T(~x);
}
MPK_INLINE bool op_not(bool x) { return !x; }

// A count that is negative, or the width or more, shifts every bit out.
template <class T>
MPK_INLINE T op_shift_left(T x, T count) {
  return bits_of(count) < kBitsIn<T> ? T(bits_of(x) << count) : T(0);
}
template <class T>
MPK_INLINE T op_shift_right_logical(T x, T count) {
  return bits_of(count) < kBitsIn<T> ? T(bits_of(x) >> count) : T(0);
}
template <class T>
MPK_INLINE T op_shift_right_arithmetic(T x, T count) {
  using Signed = typename WordOf<sizeof(T) == 8>::Signed;
  constexpr int kSpare = kBitsIn<Word<T>> - kBitsIn<T>;
  const int places = bits_of(count) < kBitsIn<T> ? int(count) : kBitsIn<T> - 1;
  return T(Signed(bits_of(x) << kSpare) >> (kSpare + places));
}

template <class T>
MPK_INLINE T op_population_count(T x) {
#ifdef __CUDACC__
  return T(__popcll(bits_of(x)));
#else
  return T(__builtin_popcountll(bits_of(x)));
#endif
}

template <class T>
MPK_INLINE T op_clz(T x) {
#ifdef __CUDACC__
  return T(__clzll(bits_of(x)) - (64 - kBitsIn<T>));
#else
  return T((x ? __builtin_clzll(bits_of(x)) : 64) - (64 - kBitsIn<T>));
#endif
}

// Conversions. A float becomes an integer by truncation, saturating, with NaN as 0.

template <class To, class From>
MPK_INLINE To op_cast(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool>) {
    constexpr u64 kHighest = ~u64(0) >> (64 - kBitsIn<To> + kIsSigned<To>);
    constexpr To kLowest = To(~kHighest);
    return x != x ? To(0) : x >= From(kHighest) ? To(kHighest) : x <= From(kLowest) ? kLowest : To(x);
  } else {
    return To(x);
  }
}

template <class To, class From>
MPK_INLINE To op_bitcast(From x) {
  return bitcast<To>(x);
}

#define MPK_STORED_AS(Narrow)                          \
  template <class Bits>                                \
  MPK_INLINE Bits op_##Narrow##_to_bits(float x) {     \
    return narrow<Narrow>(x).bits;                     \
  }                                                    \
  template <class Wide, class Bits>                    \
  MPK_INLINE Wide op_##Narrow##_from_bits(Bits bits) { \
    return widen(Narrow{bits});                        \
  }
MPK_STORED_AS(bf16)
MPK_STORED_AS(f16)
MPK_STORED_AS(f8e4m3)
MPK_STORED_AS(f8e5m2)
#undef MPK_STORED_AS

// Functions of floats. Those with long bodies are calls, so that the kernel stays small.

#define MPK_MATH(linkage, name, function)                \
  linkage float name(float x) { return function##f(x); } \
  linkage double name(double x) { return function(x); }
#define MPK_MATH2(name, function)                                        \
  MPK_OUTLINE float name(float a, float b) { return function##f(a, b); } \
  MPK_OUTLINE double name(double a, double b) { return function(a, b); }
MPK_MATH(MPK_INLINE, op_abs, fabs)
MPK_MATH(MPK_INLINE, op_floor, floor)
MPK_MATH(MPK_INLINE, op_ceil, ceil)
MPK_MATH(MPK_INLINE, op_round_away, round)
MPK_MATH(MPK_INLINE, op_round_to_even, rint)
MPK_MATH(MPK_INLINE, op_sqrt, sqrt)
MPK_MATH(MPK_INLINE, op_exp, exp)
MPK_MATH(MPK_INLINE, op_exp2, exp2)
MPK_MATH(MPK_INLINE, op_log, log)
MPK_MATH(MPK_INLINE, op_tanh, tanh)
MPK_MATH(MPK_INLINE, op_erf, erf)
MPK_MATH(MPK_INLINE, op_erfc, erfc)
MPK_MATH(MPK_OUTLINE, op_expm1, expm1)
MPK_MATH(MPK_OUTLINE, op_log2, log2)
MPK_MATH(MPK_OUTLINE, op_log1p, log1p)
MPK_MATH(MPK_OUTLINE, op_cbrt, cbrt)
MPK_MATH(MPK_OUTLINE, op_sin, sin)
MPK_MATH(MPK_OUTLINE, op_cos, cos)
MPK_MATH(MPK_OUTLINE, op_tan, tan)
MPK_MATH(MPK_OUTLINE, op_asin, asin)
MPK_MATH(MPK_OUTLINE, op_acos, acos)
MPK_MATH(MPK_OUTLINE, op_atan, atan)
MPK_MATH(MPK_OUTLINE, op_sinh, sinh)
MPK_MATH(MPK_OUTLINE, op_cosh, cosh)
MPK_MATH(MPK_OUTLINE, op_asinh, asinh)
MPK_MATH(MPK_OUTLINE, op_acosh, acosh)
MPK_MATH(MPK_OUTLINE, op_atanh, atanh)
MPK_MATH2(op_pow, pow)
MPK_MATH2(op_rem, fmod)
MPK_MATH2(op_atan2, atan2)
MPK_MATH2(op_hypot, hypot)
MPK_MATH2(op_nextafter, nextafter)

MPK_INLINE double op_logistic(double x) { return 1 / (1 + exp(-x)); }

#ifdef __CUDACC__
MPK_MATH(MPK_INLINE, op_rsqrt, rsqrt)
MPK_MATH(MPK_OUTLINE, op_erf_inv, erfinv)
MPK_MATH(MPK_OUTLINE, op_lgamma, lgamma)

// A true division has a slow path that is a call. This reciprocal is within one ulp.
MPK_INLINE float op_logistic(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + expf(-x)));
  return reciprocal;
}

// Two instructions, and within 1e-6 of exp wherever a softmax's weight is large enough to matter.
MPK_INLINE float quick_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}
#else
MPK_INLINE float quick_exp(float x) { return expf(x); }
MPK_INLINE float op_logistic(float x) { return 1 / (1 + expf(-x)); }
MPK_INLINE float op_rsqrt(float x) { return 1 / sqrtf(x); }
MPK_INLINE double op_rsqrt(double x) { return 1 / sqrt(x); }

// Plain lgamma writes a global, on which the workers would race.
MPK_OUTLINE double op_lgamma(double x) {
  int sign;
  return lgamma_r(x, &sign);
}
MPK_OUTLINE float op_lgamma(float x) { return float(op_lgamma(double(x))); }

// The C library has none. Winitzki's estimate is good to two digits, and each Halley step triples them.
MPK_OUTLINE double op_erf_inv(double x) {
  const double size = fabs(x);
  if (!(size < 1)) return size == 1 ? x * INFINITY : NAN;
  const double tail = log1p(-size * size), middle = 2 / (M_PI * 0.147) + tail / 2;
  double root = sqrt(fmax(sqrt(middle * middle - tail / 0.147) - middle, 0));
  if (size < 1e-4) root = size;
  for (int step = 0; step < 3; ++step) {
    const double error = size < 0.5 ? erf(root) - size : (1 - size) - erfc(root);
    root -= error / (M_2_SQRTPI * exp(-root * root) + root * error);
  }
  return copysign(root, x);
}
MPK_OUTLINE float op_erf_inv(float x) { return float(op_erf_inv(double(x))); }
#endif
#undef MPK_MATH
#undef MPK_MATH2

// Threefry-2x32 with 20 rounds (Salmon et al., 2011). The first word is the result's upper half.
template <class Block>
MPK_INLINE Block op_threefry(u32 key0, u32 key1, u32 x0, u32 x1) {
  const u32 keys[3] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDA};
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  x0 += key0, x1 += key1;
  MPK_UNROLL
  for (int turn = 0; turn < 20; ++turn) {
    x0 += x1;
    x1 = (x1 << kRotations[turn % 8] | x1 >> (32 - kRotations[turn % 8])) ^ x0;
    if (turn % 4 == 3) {
      const int injection = turn / 4 + 1;
      x0 += keys[injection % 3], x1 += keys[(injection + 1) % 3] + injection;
    }
  }
  return Block(x0) << 32 | x1;
}

}  // namespace mpk
