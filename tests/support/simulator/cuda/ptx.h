// Stands in for csrc/cuda/ptx.h, with each instruction as NVIDIA's PTX ISA describes it.
//
// An asynchronous copy reads its source at once, fills its destination with NaN, and lands when it is
// awaited.
#pragma once

#include "language.h"
#include "pack.h"

namespace mpk::ptx {

using simulator::block, simulator::Deferred, simulator::fail, simulator::grid, simulator::thread;

#ifdef MPK_SM80_PATH
constexpr bool kIsHopperOrLater = false;
#else
constexpr bool kIsHopperOrLater = true;
#endif

template <int kAlignment, class T>
T* aligned(T* pointer) {
  if (u64(pointer) % (kAlignment < 16 ? kAlignment : 16)) fail("an access is misaligned");
  return pointer;
}

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - block->shared + simulator::kSharedAt;
}

template <class T>
T* shared_pointer(u32 address) {
  if (address - simulator::kSharedAt >= grid.shared_bytes) fail("an access is outside shared memory");
  return reinterpret_cast<T*>(block->shared + (address - simulator::kSharedAt));
}

inline u32 thread_index() { return thread->index; }

template <int kCount>
void sync_threads() {
  simulator::synchronise(1, kCount);
}

inline void spin() { simulator::pause(simulator::State::kSpinning); }

// Time passes only while every thread waits.
inline u64 nanoseconds() { return grid.idle_rounds << 30; }

template <int kBytes>
void load_relaxed(u32* to, const char* from) {
  to[0] = 0;
  memcpy(to, aligned<kBytes>(from), kBytes);
}

template <int kBytes>
void load_early(u32* to, const char* from) {
  load_relaxed<kBytes>(to, from);
}

template <int kBytes>
void store_relaxed(char* to, const u32* from) {
  ++grid.events;
  memcpy(aligned<kBytes>(to), from, kBytes);
}

inline void store_to_peer(u32* to, u32 value) { *to = value; }
inline u32 load_from_peers(const u32* from) { return *from; }
inline void prefetch(const void*) {}
inline u32 load_acquire(const char* from) { return *reinterpret_cast<const u32*>(from); }
inline void increment_release(char* counter) { ++grid.events, ++*reinterpret_cast<u32*>(counter); }

struct Barrier {
  u16 arrivals, missing, parity;
};

inline void barrier_init(u32 barrier, int arrivals) {
  *shared_pointer<Barrier>(barrier) = {u16(arrivals), u16(arrivals), 0};
}

inline void barrier_arrive(u32 barrier) {
  Barrier& own = *shared_pointer<Barrier>(barrier);
  ++grid.events;
  if (--own.missing == 0) own.missing = own.arrivals, own.parity ^= 1;
}

inline void barrier_arrive_after_copies(u32 barrier) {
  for (int at = 0; at < thread->copies.size; ++at) block->landings.push(thread->copies.items[at]);
  thread->copies.size = 0, ++grid.events;
  block->landings.push({[](const Deferred& own) { barrier_arrive(own.words[0]); }, nullptr, {barrier}});
}

inline bool barrier_has_passed(u32 barrier, u32 parity) {
  return shared_pointer<Barrier>(barrier)->parity != parity;
}

inline u64 evict_first() { return 0; }
inline u64 evict_normally() { return 0; }

template <int kBytes>
void copy_bytes_async(u32 to, const void* from, bool is_real) {
  Deferred copy{[](const Deferred& own) { memcpy(own.to, own.words, kBytes); }, shared_pointer<char>(to)};
  if (is_real) memcpy(copy.words, aligned<kBytes>(from), kBytes);
  memset(aligned<kBytes>(copy.to), 0xFF, kBytes);
  thread->copies.push(copy);
}

inline void copy_async(u32 to, const void* from, bool is_real, u64 = 0) {
  copy_bytes_async<16>(to, from, is_real);
}
inline void copy_word_async(u32 to, const void* from, bool is_real) {
  copy_bytes_async<4>(to, from, is_real);
}
inline void end_group_of_copies() { thread->copies.push({}); }

template <int kPending>
void wait_for_groups() {
  simulator::finish_groups(thread->copies, kPending);
}

inline void wait_for_copies() { simulator::finish(thread->copies, thread->copies.size); }

// Of an 8 x 8 matrix of 16-bit elements, a lane holds row `lane / 4` from column `lane % 4 * 2`.
template <class Element>
u32 fragment_of(int lane, bool is_transposed, Element element) {
  const auto own = [&](int next) -> u32 {
    const int row = lane / 4, column = lane % 4 * 2 + next;
    return is_transposed ? element(column, row) : element(row, column);
  };
  return own(0) | own(1) << 16;
}

template <bool kTransposed, int kCount>
void load_matrices(u32 (&to)[kCount], u32 row) {
  struct Own {
    u32 *to, row;
  } own{to, row};
  meet(~0u, own, [](Own** all) {
    for (int matrix = 0; matrix < kCount; ++matrix) {
      const u16* rows[8];
      for (int at = 0; at < 8; ++at) rows[at] = aligned<16>(shared_pointer<u16>(all[matrix * 8 + at]->row));
      for (int lane = 0; lane < 32; ++lane)
        all[lane]->to[matrix] = fragment_of(lane, kTransposed, [&](int r, int c) { return rows[r][c]; });
    }
  });
}

inline u32 transpose_matrix(u32 fragment) {
  meet(~0u, fragment, [](u32** all) {
    u32 given[32];
    for (int lane = 0; lane < 32; ++lane) given[lane] = *all[lane];
    const auto element = [&](int row, int column) {
      return u16(given[row * 4 + column / 2] >> column % 2 * 16);
    };
    for (int lane = 0; lane < 32; ++lane) *all[lane] = fragment_of(lane, true, element);
  });
  return fragment;
}

template <class T>
float half_of(u32 pair, int half) {
  return widen(T{u16(pair >> 16 * half)});
}

// A lane's numbers of a[16, 4 * kOwn] and of b[4 * kOwn, 8]. Any order along k will do that both share.
template <int kOwn>
struct Operands {
  float *sums, a[2][kOwn], b[kOwn];

  void multiply() {
    meet(~0u, *this, [](Operands** all) {
      for (int at = 0; at < 128; ++at) {
        const int lane = at / 4, column = lane % 4 * 2 + at % 2;
        float sum = 0;
        for (int holder = 0; holder < 4; ++holder) {
          const float *a = all[lane / 4 * 4 + holder]->a[at / 2 % 2], *b = all[column * 4 + holder]->b;
          for (int k = 0; k < kOwn; ++k) sum += a[k] * b[k];
        }
        all[lane]->sums[at % 4] += sum;
      }
    });
  }
};

template <class T>
void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  Operands<4> own{sums};
  for (int k = 0; k < 4; ++k) {
    own.a[0][k] = half_of<T>(k < 2 ? a0 : a2, k % 2), own.a[1][k] = half_of<T>(k < 2 ? a1 : a3, k % 2);
    own.b[k] = half_of<T>(k < 2 ? b0 : b1, k % 2);
  }
  own.multiply();
}

inline void mma_tf32(float (&sums)[4], const float (&a)[4], float b0, float b1) {
  const auto cut = [](float x) { return bitcast<float>(bitcast<u32>(x) & 0xFFFFE000); };
  Operands<2>{sums, {{cut(a[0]), cut(a[2])}, {cut(a[1]), cut(a[3])}}, {cut(b0), cut(b1)}}.multiply();
}

template <class T>
u32 narrow_pair(float2 two) {
  return narrow<T>(two.x).bits | u32(narrow<T>(two.y).bits) << 16;
}

// XLA's threads flush subnormals, and this instruction does not. So it goes through doubles, by their bits.
template <class T>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto own = [&](int half) {
    const auto wide = [&](u32 pair) -> double {
      const u32 bits = pair >> 16 * half;
      const bool is_subnormal = kSame<T, bf16> && !(bits & 0x7F80);
      return is_subnormal ? (bits & 0x8000 ? -0x1p-133 : 0x1p-133) * (bits & 0x7F) : half_of<T>(pair, half);
    };
    return float(wide(a) * wide(b) + wide(c));
  };
  return narrow_pair<T>({own(0), own(1)});
}

inline u32 mask_and_flip(u32 a, u32 mask, u32 bits) { return (a & mask) ^ bits; }

inline u32 permute_with_signs(u32 word, u32 digits) {
  u32 bytes = __byte_perm(word, 0, digits);
  for (int at = 0; at < 4; ++at) {
    if (digits >> 4 * at & 8)
      bytes = bytes >> 8 * at & 128 ? bytes | 255u << 8 * at : bytes & ~(255u << 8 * at);
  }
  return bytes;
}

template <class T>
T shuffle_xor(T value, int distance) {
  return __shfl_sync(~0u, value, thread->index ^ distance);
}

}  // namespace mpk::ptx
