// Pushes a task's part into every rank's mailbox, and polls its own for theirs. The loaders run on meanwhile.
#pragma once

#include "cuda/memory.h"

namespace mpk {

template <class S>
struct Exchange : S {
  // Leaves each rank's part in a row of `parts`. A thread moves two words, with their tags, at a time.
  static MPK_INLINE bool trade(Worker& w, int rank, const char* part, char* parts) {
    const Trade trade{blockIdx.x, next_tag()};
    for_own_pairs([&](int, int other, int pair) {
      const auto both = load_plain<Pack<u32, 2>>(part + pair * 8);
      // Ranks start on different links.
      u64* const slot = trade.slot(mailbox_of_any(w.launch, modulo<kRanks>(other + rank)), rank);
      ptx::store_to_peer(slot + 2 * pair, trade.tagged(both.words[0]), trade.tagged(both.words[1]));
    });

    u64 held[kEach][2];
    int missing;
    w.wait_while([&] {
      for_own_pairs([&](int at, int sender, int pair) {
        ptx::load_from_peers(held[at], trade.slot(own_mailbox(w.launch), sender) + 2 * pair);
      });
      missing = -1;
      for_own_pairs([&](int at, int sender, int) {
        if (!trade.has_brought(held[at][0]) || !trade.has_brought(held[at][1])) missing = sender;
      });
      return missing >= 0;
    });
    if (__builtin_expect(missing >= 0, 0) && w.fault() != kAlarmed)
      atomicMin(reinterpret_cast<u32*>(w.arena() + kFaultAt), fault_of_rank(w.stage, missing));

    for_own_pairs([&](int at, int sender, int pair) {
      store_plain(parts + (sender * kPairs + pair) * 8, Pack<u32, 2>{{u32(held[at][0]), u32(held[at][1])}});
    });
    w.sync();
    if (thread_id() == 0) ++next_tag();  // the barrier that ends the task follows
    return true;
  }

 private:
  static constexpr int kPairs = S::kWords / 2, kEach = ceil_div(kRanks * kPairs, kThreads);

  template <class Use>
  static MPK_INLINE void for_own_pairs(Use use) {
    MPK_UNROLL for (int at = 0; at < kEach; ++at) {
      const int place = at * kThreads + thread_id();
      if ((at + 1) * kThreads <= kRanks * kPairs || place < kRanks * kPairs)
        use(at, quotient<kPairs>(place), modulo<kPairs>(place));
    }
  }
};

}  // namespace mpk
