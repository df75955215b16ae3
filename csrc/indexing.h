// Index arithmetic, and the reading of the plan's table.
#pragma once

#include "launch.h"
#include "scalar.h"

namespace mpk {

struct Launch {
  LaunchHeader header;
  char* buffers[kBuffers + (kRanks > 1 ? sizeof(PeersHeader) / sizeof(char*) + kRanks : 0)];
};

template <class T>
MPK_INLINE bool within(T index, i64 size) {
  return Word<T>(index) < Word<T>(size);
}

// The index of a load that its guard skips. Others may be negative too, since they count from a moved base.
struct Skipped {
  template <class T>
  MPK_INLINE operator T() const {
    static_assert(T(-1) < 0);
    return T(Word<T>(1) << (8 * sizeof(T) - 1));
  }
};

template <class T>
MPK_INLINE bool is_skipped(T index) {
  const T skipped = Skipped();
  return index == skipped;
}

// Numerators are never negative, and unsigned division is the cheaper.
template <i64 kBy, class T>
MPK_INLINE T quotient(T index) {
  return Word<T>(index) / Word<T>(kBy);
}
template <i64 kBy, class T>
MPK_INLINE T modulo(T index) {
  return Word<T>(index) % Word<T>(kBy);
}

template <i64 kLow, i64 kHigh, class T>
MPK_INLINE auto clamp(T value) {
  constexpr bool kIsWide = kHigh > 0x7FFFFFFF || kLow < -0x7FFFFFFF;
  using Result = typename WordOf<kIsWide>::Signed;
  using Compared = typename WordOf<kIsWide || sizeof(T) == 8 || kSame<T, u32>>::Signed;
  if (kSame<T, u64> && Compared(value) < 0) return Result(kHigh);
  return Result(op_min(op_max(Compared(value), Compared(kLow)), Compared(kHigh)));
}

MPK_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

MPK_INLINE u64 offset_of(AddressRow address) { return u64(address.offset_high) << 32 | address.offset_low; }

// A worker has a task in a stage if this is less than the stage's number of workers.
MPK_INLINE u32 first_task(StageRow stage, int worker) {
  return worker - stage.first_worker + (worker < stage.first_worker ? kWorkers : 0);
}

MPK_INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 31) * 0x9E3779B97F4A7C15ull;
  x = (x ^ x >> 29) * 0xD6E8FEB86659FD93ull;
  return x ^ x >> 32;
}

#define MPK_COMBINER(Name, function)      \
  struct Name {                           \
    template <class T>                    \
    static MPK_INLINE T apply(T a, T b) { \
      return function(a, b);              \
    }                                     \
  };
MPK_COMBINER(Add, op_add)
MPK_COMBINER(Mul, op_mul)
MPK_COMBINER(Max, op_max)
MPK_COMBINER(Min, op_min)
MPK_COMBINER(And, op_and)
MPK_COMBINER(Or, op_or)
MPK_COMBINER(Xor, op_xor)
#undef MPK_COMBINER

}  // namespace mpk
