// A task's surroundings on the CPU, where one thread does the work of a whole block.
#pragma once

#include <string.h>
#include <time.h>

#include "pack.h"
#include "peers.h"

namespace mpk {

inline u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return u64(now.tv_sec) * 1000000000 + now.tv_nsec;
}

inline void sleep_for(long nanoseconds) {
  const timespec delay{0, nanoseconds};
  nanosleep(&delay, nullptr);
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

// A worker's progress through its exchanges, in the arena after its list's: twice the number that have ended,
// and one more while a task is parked in the next. Stored inverted, since the arena starts as all ones.
class Trades {
 public:
  Trades(const Launch& launch, int worker)
      : launch_(launch),
        worker_(worker),
        word_(reinterpret_cast<u32*>(launch.buffers[kBuffers - 1] + kProgressAt + worker * kProgressBytes +
                                     8)) {}

  bool is_parked() const { return kRanks > 1 && count() % 2; }
  Trade begin() const { return advance(); }
  Trade end() const { return advance(); }

  // One whose part the parked task still lacks, or -1.
  int missing_rank() const {
    const Trade trade = trade_at(count());
    for (int rank = 0; rank < kRanks; ++rank) {
      if (!trade.has_brought(__atomic_load_n(trade.slot(own_mailbox(launch_), rank), __ATOMIC_ACQUIRE)))
        return rank;
    }
    return -1;
  }

 private:
  u32 count() const { return ~__atomic_load_n(word_, __ATOMIC_RELAXED); }
  Trade trade_at(u32 count) const { return {u32(worker_), first_tag(launch_) + count / 2}; }
  Trade advance() const { return trade_at(~__atomic_fetch_sub(word_, 1, __ATOMIC_RELAXED)); }

  const Launch& launch_;
  const int worker_;
  u32* const word_;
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

  void fail() const { fail(fault_of_worker(stage, number)); }

  __attribute__((cold, noinline)) void fail(u32 fault) const {
    u32* word = reinterpret_cast<u32*>(launch.buffers[kBuffers - 1] + kFaultAt);
    u32 expected = kNoFault;
    if (!__atomic_compare_exchange_n(word, &expected, fault, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      return;
    __atomic_store_n(launch.header.fault, fault, __ATOMIC_RELEASE);
    if constexpr (kRanks > 1) {
      for (int at = 0; at < kRanks; ++at)
        __atomic_store_n(alarm_of(mailbox_of_any(launch, at)), 1, __ATOMIC_RELEASE);
    }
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
