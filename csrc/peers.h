// Where ranks write to each other, on any back end. docs/several-gpus.md has the protocol.
#pragma once

#include "indexing.h"

namespace mpk {

MPK_INLINE u64 launches_before(const Launch& launch) { return u64(launch.buffers[kBuffers]); }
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
  u32 tag;
  u64 slots_at;

  MPK_INLINE Trade(const Launch& launch, int worker, u32 earlier_trades) {
    const u32 launches = launches_before(launch);
    tag = launches << 16 | (earlier_trades + 1);
    slots_at = kSlotsAt + u64(worker * 4 + launches % 2 * 2 + earlier_trades % 2) * kRanks * kSlotBytes;
  }

  MPK_INLINE u64* slot(char* mailbox, int sender) const {
    return reinterpret_cast<u64*>(mailbox + slots_at + sender * kSlotBytes);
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
