// Products of float32 on tensor cores, which read eleven bits of a number. Two such terms hold 22.
#pragma once

#include "cuda/ptx.h"
#include "streams.h"

namespace mpk {

// An infinity is all in the high term, and must meet no low one, which may be zero.
struct Terms {
  float high, finite_high, low;

  MPK_INLINE Terms(float x) : high(bitcast<float>(bitcast<u32>(x) & 0xFFFFE000)) {
    const bool is_finite = fabsf(x) < bitcast<float>(0x7F800000u);
    finite_high = is_finite ? high : 0.f, low = is_finite ? x - high : 0.f;
  }
};

// Whether one term holds every number of a code.
template <class C, class T = typename C::Stored>
constexpr bool kHasOneTerm = C::kCoding != Coding::kOther && C::kOffset * C::kOffset <= 1 << 20 &&
                             (sizeof(T) == 1 || kSame<T, bf16> || kSame<T, f16>);

// sums[16, 8] += a[16, 8] * b[8, 8]. A lane has a's rows `lane / 4` and eight on, at one k and then at
// another, and b's column `lane / 4` at the same two.
template <bool kIsOneTerm>
MPK_INLINE void multiply_floats(float (&sums)[4], const Terms (&a)[4], Terms b0, Terms b1) {
  // Tensor cores round towards zero, which a long sum would show.
  float own[4] = {};
  if constexpr (!kIsOneTerm)
    ptx::mma_tf32(own, {a[0].low, a[1].low, a[2].low, a[3].low}, b0.finite_high, b1.finite_high);
  ptx::mma_tf32(own, {a[0].finite_high, a[1].finite_high, a[2].finite_high, a[3].finite_high}, b0.low,
                b1.low);
  ptx::mma_tf32(own, {a[0].high, a[1].high, a[2].high, a[3].high}, b0.high, b1.high);
  MPK_UNROLL for (int at = 0; at < 4; ++at) sums[at] += own[at];
}

}  // namespace mpk
