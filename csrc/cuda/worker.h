// One thread's view of its block: shared memory, barriers, bounded waits and the profile.
#pragma once

#include "cuda/ptx.h"
#include "peers.h"

namespace mpk {

constexpr int kThreads = kWarps * 32, kLoaders = kLoaderWarps * 32;
constexpr int kLocalsAt = kRingTiles * kTileBytes, kBarriersAt = kLocalsAt + kLocalBytes;
constexpr int kPointersAt = kBarriersAt + kBarrierBytes;

extern __shared__ __align__(128) char shared_memory[];

MPK_INLINE u32 thread_id() {
  const u32 id = ptx::thread_index();
  __builtin_assume(id < kThreads + kLoaders);
  return id;
}
MPK_INLINE int lane_id() { return thread_id() % 32; }
MPK_INLINE int warp_id() { return thread_id() / 32; }

MPK_INLINE char** buffer_pointers() { return reinterpret_cast<char**>(shared_memory + kPointersAt); }
MPK_INLINE char* resolve(AddressRow address) {
  return buffer_pointers()[address.buffer] + offset_of(address);
}

// A stage's buffers. Lane i holds the address of buffer i, so the whole warp must ask together.
struct Addresses {
  char* held;
  const AddressRow* rows;

  template <class Array>
  MPK_INLINE Array get(int number) const {
    const u64 address = number < 32 ? __shfl_sync(~0u, u64(held), number) : u64(resolve(rows[number]));
    return {static_cast<decltype(Array::data)>(__cvta_global_to_generic(address))};
  }
};

// A place in the ring: a tile, and the parity of the number of laps so far.
struct RingCursor {
  int tile = 0;
  u32 parity = 0;

  MPK_INLINE void advance(int tiles = 1) {
    if ((tile += tiles) >= kRingTiles) tile -= kRingTiles, parity ^= 1;
  }

  MPK_INLINE RingCursor after(u32 count) const {
    constexpr u32 kLap = kRingTiles > 0 ? kRingTiles : 1;
    return {int((tile + count) % kLap), parity ^ (tile + count) / kLap % 2};
  }
};

constexpr u32 kSpinsPerCheck = 256;

// When a wait began, or 0 if it must end.
MPK_INLINE u32 check_clock(u32 began, u64 timeout_ns, char* fault_word, int stage) {
  constexpr int kTickBits = 20;  // about a millisecond
  constexpr u32 kNonzero = 1u << 31;
  const u32 now = ptx::nanoseconds() >> kTickBits | kNonzero;
  if (began == 0) began = now;
  u32 fault;
  ptx::load_relaxed<4>(&fault, fault_word);
  if (fault == kNoFault && (now - began) % kNonzero <= timeout_ns >> kTickBits) return began;
  if (fault != kAlarmed) atomicMin(reinterpret_cast<u32*>(fault_word), fault_of_worker(stage, blockIdx.x));
  __threadfence();
  return 0;
}

// A call, so that the code of every wait is short.
template <class = void>
MPK_OUTLINE u32 watch_clock(u32 began, u64 timeout_ns, char* fault_word, int stage) {
  return check_clock(began, timeout_ns, fault_word, stage);
}

MPK_INLINE bool is_alarmed(const Launch& launch) {
  return ptx::load_from_peers(alarm_of(own_mailbox(launch)));
}

// The same among ranks. All of them are alarmed before this thread goes on to make junk for them.
template <class = void>
MPK_OUTLINE u32 watch_clock_and_ranks(u32 began, const Launch& launch, int stage) {
  char* const fault_word = launch.buffers[kBuffers - 1] + kFaultAt;
  const bool was_alarmed = is_alarmed(launch);
  if (was_alarmed) __threadfence();  // if this rank raised the alarm, its fault is seen too
  u32 fault;
  ptx::load_relaxed<4>(&fault, fault_word);
  if (was_alarmed && fault >= kAlarmed) {
    atomicMin(reinterpret_cast<u32*>(fault_word), kAlarmed);
  } else if ((began = check_clock(began, launch.header.timeout_ns, fault_word, stage)) != 0) {
    return began;
  }
  MPK_ROLLED for (int at = 0; at < kRanks; ++at) ptx::store_to_peer(alarm_of(mailbox_of_any(launch, at)), 1);
  __threadfence_system();
  return 0;
}

// That of this worker's next exchange. Registers are too scarce to hold it through every other task.
MPK_INLINE u32& next_tag() { return *reinterpret_cast<u32*>(shared_memory + kPointersAt - 8); }

struct WorkerState {
  int stage = 0;
  u32 patience = kSpinsPerCheck;  // spins until a wait first looks at the clock
  RingCursor next, oldest_in_flight;
  int in_flight = 0;
  u32 starved_ns = 0, hidden_zero = 0;
};

struct Worker : WorkerState {
  const Launch& launch;

  MPK_INLINE char* arena() const { return launch.buffers[kBuffers - 1]; }
  MPK_INLINE const Table& table() const {
    return *reinterpret_cast<const Table*>(launch.buffers[kTableBuffer]);
  }

  template <class T>
  MPK_INLINE Local<T> local(int offset) const {
    return {reinterpret_cast<T*>(shared_memory + kLocalsAt + offset)};
  }

  // A barrier for the compute warps.
  MPK_INLINE void sync() const { ptx::sync_threads<kThreads>(); }

  MPK_INLINE u32 fault() const {
    u32 word;
    ptx::load_relaxed<4>(&word, arena() + kFaultAt);
    return word;
  }

  // Calls `retry()` while `is_waiting()`. After a timeout anywhere, this and all later waits end at once. The
  // thread then runs on with junk, which is safe because every index that reads data is clamped.
  template <class IsWaiting, class Retry>
  MPK_INLINE void wait_while(IsWaiting is_waiting, Retry retry) {
    MPK_ROLLED for (u32 spins = patience, began = 0; is_waiting();) {
      ptx::spin();
      retry();
      if (__builtin_expect(--spins != 0, 1)) continue;
      if constexpr (kRanks > 1) {
        began = watch_clock_and_ranks(began, launch, stage);
      } else {
        began = watch_clock(began, launch.header.timeout_ns, arena() + kFaultAt, stage);
      }
      spins = kSpinsPerCheck;
      if (began == 0) {
        patience = 1;
        break;
      }
    }
  }

  template <class IsWaiting>
  MPK_INLINE void wait_while(IsWaiting is_waiting) {
    wait_while(is_waiting, [] {});
  }

  // The barrier that ended the last task has ordered its loads before this.
  MPK_INLINE void signal_fence() const {
    if (thread_id() == kThreads - 1) ptx::increment_release(arena() + kFenceAt);
  }

  // The counter starts at -1, like all of the arena.
  MPK_INLINE void await_fence() {
    if (thread_id() == 0) wait_while([&] { return ptx::load_acquire(arena() + kFenceAt) != kWorkers - 1; });
    sync();
  }

  MPK_INLINE void raise(Mailbox<u32> counter) const {
    sync();
    if (thread_id() == kThreads - 1) ptx::increment_release(counter.address(0));
  }

  // Each `turn` is another warp's, so that the waits overlap. A barrier must follow.
  MPK_INLINE void await(Mailbox<u32> counter, u32 workers, int turn) {
    if (thread_id() == turn % kWarps * 32)
      wait_while([&] { return ptx::load_acquire(counter.address(0)) != workers - 1; });
    __syncwarp();
  }

  // For loaders, which meet at no barrier: each lane sees the counter itself.
  MPK_INLINE void await_to_stream(Mailbox<u32> counter, u32 workers) {
    wait_while([&] { return ptx::load_acquire(counter.address(0)) != workers - 1; });
    __syncwarp();
  }

  MPK_INLINE void record(Mark mark, u32 value) const {
    if constexpr (kProfileBuffer >= 0) {
      u32* profile = reinterpret_cast<u32*>(launch.buffers[kProfileBuffer]);
      if (thread_id() % kThreads == 0) profile[(stage * kWorkers + blockIdx.x) * kMarks + mark] = value;
    }
  }

  MPK_INLINE u32 profile_clock() const { return kProfileBuffer >= 0 ? ptx::nanoseconds() : 0; }
  MPK_INLINE void mark(Mark mark) const { record(mark, profile_clock()); }
};

}  // namespace mpk
