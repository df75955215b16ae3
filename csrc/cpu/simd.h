// One chunk of a streamed array, as a vector of floats.
#pragma once

#include "cpu/worker.h"
#include "shapes.h"

#if defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#endif

namespace mpk {

// GCC ignores a vector size that depends on a template's parameter.
template <int kLanes>
struct FloatVector;
template <>
struct FloatVector<4> {
  using Type = float __attribute__((vector_size(16)));
};
template <>
struct FloatVector<8> {
  using Type = float __attribute__((vector_size(32)));
};
template <>
struct FloatVector<16> {
  using Type = float __attribute__((vector_size(64)));
};

template <class T>
struct Simd {
  static constexpr int kLanes = kChunkBytes / sizeof(T);
  using Floats = typename FloatVector<kLanes>::Type;

  static MPK_INLINE Floats of(const float* from) {
    Floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
  }

  // The compiler drops a `decode` that does nothing, and vectorises most others.
  template <class Decode>
  static MPK_INLINE Floats decoded(const T* from, Decode decode) {
    Floats vector;
    if constexpr (kSame<T, float>) {
      vector = of(from);
#if defined(__AVX2__) && defined(__F16C__)
    } else if constexpr (kSame<T, bf16>) {
      vector = Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)), 16));
    } else if constexpr (kSame<T, f16>) {
      vector = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#endif
    } else {
      float lanes[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = decode(widen(from[lane]));
      return of(lanes);
    }
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; ++lane) vector[lane] = decode(vector[lane]);
    return vector;
  }

  static MPK_INLINE float sum(Floats vector) {
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += vector[lane];
    return total;
  }
};

}  // namespace mpk
