// The exchange on the CPU. A task whose peers are behind is parked, and runs again from its start.
#pragma once

#include "cpu/worker.h"

namespace mpk {

template <class S>
struct Exchange : S {
  // Whether it has left each rank's part in a row of `parts`.
  static bool trade(Worker& w, int rank, const char* part, char* parts) {
    const Trades trades(w.launch, w.number);
    if (!trades.is_parked()) {
      const Trade trade = trades.begin();
      for (int other = 0; other < kRanks; ++other)
        send(trade, part, trade.slot(mailbox_of_any(w.launch, other), rank));
    }
    if (trades.missing_rank() >= 0) return false;
    const Trade trade = trades.end();
    for (int sender = 0; sender < kRanks; ++sender) {
      for (int at = 0; at < S::kWords; ++at) {
        const u32 word = trade.slot(own_mailbox(w.launch), sender)[at];
        memcpy(parts + (sender * S::kWords + at) * 4, &word, 4);
      }
    }
    return true;
  }

 private:
  // The first word goes last, and stands for all. The others are plain, so a sanitizer checks the protocol.
  static void send(Trade trade, const char* part, u64* slot) {
    u32 words[S::kWords];
    memcpy(words, part, sizeof words);
    for (int at = 1; at < S::kWords; ++at) slot[at] = trade.tagged(words[at]);
    __atomic_store_n(slot, trade.tagged(words[0]), __ATOMIC_RELEASE);
  }
};

}  // namespace mpk
