// The PTX instructions that the kernel uses. None is newer than sm_80, but for a better wait on sm_90.
#pragma once

#include "pack.h"

namespace mpk::ptx {

MPK_INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T>
MPK_INLINE T* shared_pointer(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Volatile, or the compiler would compute every routine's offsets at the kernel's start, and spill them.
MPK_INLINE u32 thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A barrier for a block's first threads.
template <int kCount>
MPK_INLINE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kCount) : "memory");
}

// Each turn of a wait. A GPU needs no telling to run other threads meanwhile, but a simulator does.
MPK_INLINE void spin() {}

MPK_INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

#define MPK_LOAD(name, form)                                                                  \
  template <int kBytes>                                                                       \
  MPK_INLINE void name(u32* to, const char* from) {                                           \
    if constexpr (kBytes == 1) asm volatile(form ".u8 %0, [%1];" : "=r"(to[0]) : "l"(from));  \
    if constexpr (kBytes == 2) asm volatile(form ".u16 %0, [%1];" : "=r"(to[0]) : "l"(from)); \
    if constexpr (kBytes == 4) asm volatile(form ".u32 %0, [%1];" : "=r"(to[0]) : "l"(from)); \
    if constexpr (kBytes == 8)                                                                \
      asm volatile(form ".v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));    \
    if constexpr (kBytes >= 16)                                                               \
      asm volatile(form ".v4.u32 {%0, %1, %2, %3}, [%4];"                                     \
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                       \
                   : "l"(from));                                                              \
    if constexpr (kBytes > 16) name<kBytes - 16>(to + 4, from + 16);                          \
  }
// Volatile, so that a load issued before a poll stays before it.
MPK_LOAD(load_early, "ld.global.nc")
MPK_LOAD(load_relaxed, "ld.relaxed.gpu.global")
#undef MPK_LOAD

template <int kBytes>
MPK_INLINE void store_relaxed(char* to, const u32* from) {
  if constexpr (kBytes == 2) asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(to), "r"(from[0]));
  if constexpr (kBytes == 4) asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(from[0]));
  if constexpr (kBytes == 8)
    asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(from[0]), "r"(from[1]));
  if constexpr (kBytes >= 16)
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(from[0]), "r"(from[1]),
                 "r"(from[2]), "r"(from[3]));
  if constexpr (kBytes > 16) store_relaxed<kBytes - 16>(to + 16, from + 4);
}

// Between devices. Each 64-bit element arrives whole.
MPK_INLINE void store_to_peer(u32* to, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

MPK_INLINE void store_to_peer(u64* to, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(first), "l"(second));
}

MPK_INLINE u32 load_from_peers(const u32* from) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

MPK_INLINE void load_from_peers(u64 (&to)[2], const u64* from) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(to[0]), "=l"(to[1]) : "l"(from));
}

MPK_INLINE void prefetch(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }

MPK_INLINE u32 load_acquire(const char* from) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

MPK_INLINE void increment_release(char* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

MPK_INLINE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

MPK_INLINE void barrier_arrive(u32 barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

MPK_INLINE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#if __CUDA_ARCH__ >= 900 && !defined(MPK_SM80_PATH)
constexpr bool kIsHopperOrLater = true;
#define MPK_BARRIER_WAIT "mbarrier.try_wait"
#else
constexpr bool kIsHopperOrLater = false;
#define MPK_BARRIER_WAIT "mbarrier.test_wait"
#endif

MPK_INLINE bool barrier_has_passed(u32 barrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; " MPK_BARRIER_WAIT ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(barrier), "r"(parity)
               : "memory");
  return passed;
}

// Weights are read once, so they leave L2 first, and activations and gains stay.
MPK_INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// For weights that another SM is about to read too, which they would not survive otherwise.
MPK_INLINE u64 evict_normally() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Copies 16 bytes, or writes as many zeros.
MPK_INLINE void copy_async(u32 to, const void* from, bool is_real, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(is_real ? 16 : 0), "l"(policy));
}

// The same for data that other SMs read too, which should stay in L2.
MPK_INLINE void copy_async(u32 to, const void* from, bool is_real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_real ? 16 : 0)
               : "memory");
}

MPK_INLINE void copy_word_async(u32 to, const void* from, bool is_real) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(is_real ? 4 : 0)
               : "memory");
}

MPK_INLINE void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For all but this thread's latest groups.
template <int kPending>
MPK_INLINE void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

MPK_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit elements; each lane gives the address of one row.
template <bool kTransposed>
MPK_INLINE void load_matrices(u32 (&to)[4], u32 row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// Two, whose rows the first sixteen lanes give.
template <bool kTransposed>
MPK_INLINE void load_matrices(u32 (&to)[2], u32 row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(row)
                 : "memory");
  }
}

MPK_INLINE u32 transpose_matrix(u32 fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// sums[16, 8] += a[16, 16] * b[16, 8]
template <class T>
MPK_INLINE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MPK_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (kSame<T, bf16>) {
    MPK_MMA("bf16");
  } else {
    MPK_MMA("f16");
  }
#undef MPK_MMA
}

// sums[16, 8] += a[16, 8] * b[8, 8], of each number's first eleven bits.
MPK_INLINE void mma_tf32(float (&sums)[4], const float (&a)[4], float b0, float b1) {
  const auto bits = [](float x) { return bitcast<u32>(x); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b0)), "r"(bits(b1)));
}

// Both rounded in one instruction, the first to the low half.
template <class T>
MPK_INLINE u32 narrow_pair(float2 two) {
  u32 pair;
  if constexpr (kSame<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(two.y), "f"(two.x));
  if constexpr (kSame<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(two.y), "f"(two.x));
  return pair;
}

// a * b + c, on two narrow floats at once.
template <class T>
MPK_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  if constexpr (kSame<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if constexpr (kSame<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (a & mask) ^ bits in one instruction, which the assembler does not find for two constants.
MPK_INLINE u32 mask_and_flip(u32 a, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(a) : "r"(mask), "r"(bits));
  return a;
}

// As `__byte_perm`, but a digit from 8 on repeats its byte's sign.
MPK_INLINE u32 permute_with_signs(u32 word, u32 digits) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(digits));
  return word;
}

template <class T>
MPK_INLINE T shuffle_xor(T value, int distance) {
  if constexpr (sizeof(T) < 4) {
    return T(__shfl_xor_sync(~0u, int(value), distance));
  } else {
    return __shfl_xor_sync(~0u, value, distance);
  }
}

}  // namespace mpk::ptx
