// Where ranks write to each other, on any back end. docs/several-gpus.md has the protocol.
#pragma once

#include "indexing.h"

namespace mpk {

// A tag is the launch's number, and below it the count of a worker's exchanges, from 1.
MPK_INLINE u32 first_tag(const Launch& launch) { return u32(u64(launch.buffers[kBuffers])) << 16 | 1; }
MPK_INLINE char* own_mailbox(const Launch& launch) { return launch.buffers[kBuffers + 1]; }
MPK_INLINE char* mailbox_of_any(const Launch& launch, int at) { return launch.buffers[kBuffers + 2 + at]; }

// Nonzero once any rank has timed out, until the host clears the mailbox.
MPK_INLINE u32* alarm_of(char* mailbox) { return reinterpret_cast<u32*>(mailbox); }

MPK_INLINE u32 fault_of_worker(int stage, int worker) {
  return stage << kFaultStageShift | (worker + (kRanks > 1 ? kRanks : 0));
}
MPK_INLINE u32 fault_of_rank(int stage, int rank) { return stage << kFaultStageShift | rank; }

// One of a worker's exchanges with the same worker of every rank. Each word of it carries its tag, so nothing
// is cleared. Exchanges alternate between two slots, and launches between two pairs of slots.
struct Trade {
  u32 worker, tag;

  MPK_INLINE u64* slot(char* mailbox, int sender) const {
    const u32 number = (worker * 4 + (tag >> 16) % 2 * 2 + tag % 2) * kRanks + sender;
    return reinterpret_cast<u64*>(mailbox + kSlotsAt + u64(number) * kSlotBytes);
  }
  MPK_INLINE u64 tagged(u32 word) const { return u64(tag) << 32 | word; }
  MPK_INLINE bool has_brought(u64 tagged_word) const { return tagged_word >> 32 == tag; }
};

// A task sends kBytes to each rank.
template <class P>
struct ExchangeShape {
  static constexpr int kWords = P::kBytes / 4;

  template <class Routine, class Worker, class Addresses>
  static MPK_INLINE void stream(Worker&, Addresses, int) {}
};

}  // namespace mpk
