// Hopper's instructions for a warpgroup: four warps that start a product together, and go on while it runs.
#pragma once

#include "cuda/ptx.h"

namespace mpk::ptx {

// All of a warpgroup's threads change to so many registers. Those who take more wait until others give some
// up.
template <int kCount, bool kIsMore>
MPK_INLINE void set_registers() {
  if constexpr (kIsMore) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  if constexpr (!kIsMore) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// After the operands' registers are written, and before the first product of a group.
MPK_INLINE void begin_group_of_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MPK_INLINE void end_group_of_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// For all but this warp's latest groups. Until then, their registers and shared memory must not be touched.
template <int kPending>
MPK_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving work on these registers past a wait.
template <int kCount>
MPK_INLINE void pin(float (&sums)[kCount]) {
  MPK_UNROLL for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// And from putting off the work on these until its products have begun.
MPK_INLINE void pin(u32 (&words)[4]) { MPK_UNROLL for (u32& word : words) asm volatile("" : "+r"(word)); }

#define MPK_SUMS_8 "%0, %1, %2, %3"
#define MPK_SUMS_16 MPK_SUMS_8 ", %4, %5, %6, %7"
#define MPK_SUMS_24 MPK_SUMS_16 ", %8, %9, %10, %11"
#define MPK_SUMS_32 MPK_SUMS_24 ", %12, %13, %14, %15"
#define MPK_SUMS_48 MPK_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MPK_SUMS_64 MPK_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MPK_SUMS_96 \
  MPK_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define MPK_SUMS_128 \
  MPK_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MPK_SUMS_192                                                                                  \
  MPK_SUMS_128                                                                                        \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, " \
  "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define MPK_SUMS_256                                                                                     \
  MPK_SUMS_192                                                                                           \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define MPK_TIED_8(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define MPK_TIED_16(at) MPK_TIED_8(at), MPK_TIED_8(at + 4)
#define MPK_TIED_24(at) MPK_TIED_16(at), MPK_TIED_8(at + 8)
#define MPK_TIED_32(at) MPK_TIED_16(at), MPK_TIED_16(at + 8)
#define MPK_TIED_48(at) MPK_TIED_32(at), MPK_TIED_16(at + 16)
#define MPK_TIED_64(at) MPK_TIED_32(at), MPK_TIED_32(at + 16)
#define MPK_TIED_96(at) MPK_TIED_64(at), MPK_TIED_32(at + 32)
#define MPK_TIED_128(at) MPK_TIED_64(at), MPK_TIED_64(at + 32)
#define MPK_TIED_192(at) MPK_TIED_128(at), MPK_TIED_64(at + 64)
#define MPK_TIED_256(at) MPK_TIED_128(at), MPK_TIED_128(at + 64)
#define MPK_WGMMA_OF(type, rows, operands, is_added)                              \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " is_added                         \
               ", 0; "                                                            \
               "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type \
               " "                                                                \
               "{" MPK_SUMS_##rows "}, " operands ", p, 1, 1, 0; }"               \
               : MPK_TIED_##rows(0)                                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)))
#define MPK_WGMMA(rows, operands, is_added)                                                      \
  if constexpr (kRows == rows && kSame<T, bf16>) MPK_WGMMA_OF("bf16", rows, operands, is_added); \
  if constexpr (kRows == rows && kSame<T, f16>) MPK_WGMMA_OF("f16", rows, operands, is_added);

// Starts sums[64, kRows] = a[64, 16] * b[16, kRows], plus the sums so far if it `adds`. kRows is a power of
// two, or three times one. Each warp holds 16 of the 64 as `mma` has them, and `b` is a descriptor of shared
// memory.
template <class T, int kRows>
MPK_INLINE void wgmma(float* sums, const u32 (&a)[4], u64 b, bool adds) {
  MPK_WGMMA(8, "{%4, %5, %6, %7}, %8", "%9")
  MPK_WGMMA(16, "{%8, %9, %10, %11}, %12", "%13")
  MPK_WGMMA(24, "{%12, %13, %14, %15}, %16", "%17")
  MPK_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21")
  MPK_WGMMA(48, "{%24, %25, %26, %27}, %28", "%29")
  MPK_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37")
  MPK_WGMMA(96, "{%48, %49, %50, %51}, %52", "%53")
  MPK_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69")
  MPK_WGMMA(192, "{%96, %97, %98, %99}, %100", "%101")
  MPK_WGMMA(256, "{%128, %129, %130, %131}, %132", "%133")
}

#undef MPK_WGMMA
#undef MPK_WGMMA_OF
#undef MPK_SUMS_8
#undef MPK_TIED_8
#undef MPK_SUMS_16
#undef MPK_TIED_16
#undef MPK_SUMS_24
#undef MPK_TIED_24
#undef MPK_SUMS_32
#undef MPK_TIED_32
#undef MPK_SUMS_48
#undef MPK_TIED_48
#undef MPK_SUMS_64
#undef MPK_TIED_64
#undef MPK_SUMS_96
#undef MPK_TIED_96
#undef MPK_SUMS_128
#undef MPK_TIED_128
#undef MPK_SUMS_192
#undef MPK_TIED_192
#undef MPK_SUMS_256
#undef MPK_TIED_256

}  // namespace mpk::ptx
