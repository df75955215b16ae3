// CUDA's keywords and built-in functions, for the host's compiler. The scalar headers keep their host forms.
#pragma once

#include "scalar.h"
#include "threads.h"

#define __CUDACC__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __noinline__
#define __align__(bytes)
#define __launch_bounds__(...)
#define __builtin_assume(fact) ((fact) ? void() : simulator::fail("it is assumed that " #fact))
#undef MPK_INLINE
#define MPK_INLINE inline

#define shared_memory (*simulated_shared())
#define threadIdx (Index{simulator::thread->index})
#define blockIdx (Index{simulator::block->index})

namespace mpk {

using simulator::meet;

struct Index {
  u32 x;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  u32 x, y;
};

inline char (*simulated_shared()) [] { return reinterpret_cast<char (*)[]>(simulator::block->shared); }

template <class A, class B>
constexpr auto min(A a, B b) -> decltype(a + b) {
  return a < b ? a : b;
}
template <class A, class B>
constexpr auto max(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}

inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline void* __cvta_global_to_generic(u64 address) { return reinterpret_cast<void*>(address); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __nanosleep(u32) {}
inline void __syncthreads() { simulator::synchronise(0, simulator::grid.threads); }

inline u32 __byte_perm(u32 low, u32 high, u32 digits) {
  u32 word = 0;
  for (int at = 0; at < 4; ++at)
    word |= ((u64(high) << 32 | low) >> 8 * (digits >> 4 * at & 7) & 255) << 8 * at;
  return word;
}

#define MPK_ATOMIC(name, function) \
  template <class T>               \
  void name(T* to, T value) {      \
    *to = function(*to, value);    \
  }
MPK_ATOMIC(atomicAdd, op_add)
MPK_ATOMIC(atomicMax, op_max)
MPK_ATOMIC(atomicMin, op_min)
MPK_ATOMIC(atomicAnd, op_and)
MPK_ATOMIC(atomicOr, op_or)
MPK_ATOMIC(atomicXor, op_xor)
#undef MPK_ATOMIC

inline void __syncwarp(u32 mask = ~0u) {
  meet(mask, mask, [](auto) {});
}

template <class T>
T __shfl_sync(u32 mask, T value, int from) {
  struct Own {
    T given, taken;
    int from;
  } own{value, value, from & 31};
  meet(mask, own, [](Own** all) {
    for (int lane = 0; lane < 32; ++lane) {
      if (all[lane] && all[all[lane]->from]) all[lane]->taken = all[all[lane]->from]->given;
    }
  });
  return own.taken;
}

template <class T, class Combine>
T reduced(u32 mask, T value, Combine combine) {
  meet(mask, value, [&](T** all) {
    T total = value;
    for (int lane = 0; lane < 32; ++lane)
      total = all[lane] && all[lane] != &value ? combine(total, *all[lane]) : total;
    for (int lane = 0; lane < 32; ++lane) *(all[lane] ? all[lane] : &value) = total;
  });
  return value;
}

#define MPK_REDUCTION(name, function)                                     \
  template <class T>                                                      \
  T name(u32 mask, T value) {                                             \
    return reduced(mask, value, [](T a, T b) { return function(a, b); }); \
  }
MPK_REDUCTION(__reduce_add_sync, op_add)
MPK_REDUCTION(__reduce_max_sync, op_max)
MPK_REDUCTION(__reduce_min_sync, op_min)
#undef MPK_REDUCTION

inline u32 __ballot_sync(u32 mask, bool vote) {
  return reduced(mask, u32(vote) << threadIdx.x % 32, [](u32 a, u32 b) { return a | b; });
}
inline bool __any_sync(u32 mask, bool vote) { return __ballot_sync(mask, vote); }

inline u32 __match_any_sync(u32 mask, int value) {
  struct Own {
    int value;
    u32 peers;
  } own{value, 0};
  meet(mask, own, [](Own** all) {
    for (int pair = 0; pair < 32 * 32; ++pair) {
      Own *const a = all[pair / 32], *const b = all[pair % 32];
      if (a && b && a->value == b->value) a->peers |= 1u << pair % 32;
    }
  });
  return own.peers;
}

}  // namespace mpk
