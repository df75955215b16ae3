// The mailboxes of a step that several CPU devices run together. Each call has its own.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>

#include "ffi/step.h"

namespace mpk {

struct CpuMailboxes {
  explicit CpuMailboxes(const Plan& plan);

  std::unique_ptr<char, decltype(&std::free)> bytes;
  std::vector<unsigned> faults;
  std::vector<int> ordinals;
  int arrived = 0;
};

struct CpuSeat {
  std::shared_ptr<CpuMailboxes> mailboxes;
  int number;
};

// One custom call of one executable, which all of its devices share.
class CpuSite {
 public:
  // Never waits. No rank ends a call before all have begun it, so a run has one call at a time to join.
  CpuSeat Join(const Plan& plan, int64_t run, int ordinal);

 private:
  std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<CpuMailboxes>> gathering_;
};

}  // namespace mpk
