// Stands in for csrc/cuda/wgmma.h. A product reads shared memory and writes its sums only when it is awaited.
#pragma once

#include "cuda/ptx.h"

namespace mpk::ptx {

template <int kCount, bool kIsMore>
void set_registers() {}

inline void begin_group_of_products() { __syncwarp(); }
inline void end_group_of_products() { thread->products.push({}); }

template <int kPending>
void wait_for_products() {
  simulator::finish_groups(thread->products, kPending);
}

template <class T, int kCount>
void pin(T (&)[kCount]) {}

// Of a matrix whose rows run along k, in the 128-byte swizzle.
inline const u16* described(u64 descriptor, int row, int k) {
  if (descriptor >> 49 != 1 << 13) fail("a descriptor has another swizzle, or a base offset");
  const u32 start = (descriptor & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  if (start % 1024 > 96) fail("a descriptor does not start in the first row of its swizzle");
  const u32 address = start + row / 8 * stride + row % 8 * 128 + k * 2;
  return shared_pointer<u16>(address ^ (address >> 3 & 0x70));
}

template <class T, int kRows>
void finish_product(const Deferred& product) {
  meet(~0u, product, [](const Deferred** all) {
    float a[16][16], b[16];
    for (int at = 0; at < 256; ++at) {
      const int m = at / 16, k = at % 16;
      const Deferred& holder = *all[m % 8 * 4 + k % 8 / 2];
      if (holder.words[2] != all[0]->words[2]) fail("a warp's lanes have different descriptors");
      a[m][k] = half_of<T>(reinterpret_cast<const u32*>(holder.words)[m / 8 + k / 8 * 2], k % 2);
    }
    for (int row = 0; row < kRows; ++row) {
      for (int k = 0; k < 16; ++k) b[k] = widen(T{*described(all[0]->words[2], row, k)});
      for (int m = 0; m < 16; ++m) {
        float& sum = static_cast<float*>(all[m % 8 * 4 + row % 8 / 2]->to)[row / 8 * 4 + m / 8 * 2 + row % 2];
        if (!all[0]->words[3]) sum = 0;
        for (int k = 0; k < 16; ++k) sum += a[m][k] * b[k];
      }
    }
  });
}

template <class T, int kRows>
void wgmma(float* sums, const u32 (&a)[4], u64 b, bool adds) {
  static_assert(kRows >= 8 && kRows <= 256 && kRows % 8 == 0);
  Deferred product{finish_product<T, kRows>, sums, {0, 0, b, adds}};
  memcpy(product.words, a, sizeof a);
  thread->products.push(product);
}

}  // namespace mpk::ptx
