// A task's surroundings on the CPU, where one thread does the work of a whole block.
#pragma once

#include <string.h>
#include <time.h>

#include "indexing.h"
#include "pack.h"

namespace mpk {

inline u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return u64(now.tv_sec) * 1000000000 + now.tv_nsec;
}

struct Addresses {
  const Launch& launch;
  const AddressRow* rows;

  template <class Array>
  MPK_INLINE Array get(int number) const {
    return {reinterpret_cast<decltype(Array::data)>(launch.buffers[rows[number].buffer] +
                                                    offset_of(rows[number]))};
  }
};

struct Worker {
  const Launch& launch;
  char* locals;
  int stage, number;

  template <class T>
  MPK_INLINE Local<T> local(int offset) const {
    return {reinterpret_cast<T*>(locals + offset)};
  }

  // A task starts only when its events have fired, and the fence and the counters are among them.
  void sync() const {}
  void signal_fence() const {}
  void await_fence() const {}
  void raise(Mailbox<u32>) const {}
  void await(Mailbox<u32>, int, int) const {}
  void await_to_stream(Mailbox<u32>, int) const {}

  __attribute__((cold, noinline)) void fail() const {
    u32* word = reinterpret_cast<u32*>(launch.buffers[kBuffers - 1] + kFaultAt);
    u32 expected = kNoFault;
    __atomic_compare_exchange_n(word, &expected, stage << kFaultStageShift | number, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
    if (expected == kNoFault)
      __atomic_store_n(launch.header.fault, stage << kFaultStageShift | number, __ATOMIC_RELAXED);
  }

  void record(Mark mark, u32 value) const {
    if constexpr (kProfileBuffer >= 0) {
      reinterpret_cast<u32*>(launch.buffers[kProfileBuffer])[(stage * kWorkers + number) * kMarks + mark] =
          value;
    }
  }

  void mark(Mark mark) const {
    if constexpr (kProfileBuffer >= 0) record(mark, nanoseconds());
  }
};

// Where a GPU would poll for ever, this fails at once.
template <int kLanes, class T, Space kSpace, class Index>
MPK_INLINE auto load(Worker& w, Array<T, kSpace> array, Index index) {
  auto vector = pack_for<kLanes>(array);
  memcpy(vector.words, array.address(index), vector.kBytes);
  if constexpr (kSpace == Space::kMailbox) {
    if (vector.has_unwritten()) w.fail();
  }
  return vector;
}

template <class T, Space kSpace, class Index, class Vector>
MPK_INLINE void store(Array<T, kSpace> array, Index index, const Vector& vector) {
  memcpy(array.address(index), vector.words, Vector::kBytes);
}

// One thread leaves the whole of a reduction in its first part.
template <int kParts, int kStride, class Combiner, class T>
MPK_INLINE T total(Local<T> parts, int index) {
  return parts.data[index];
}

}  // namespace mpk
