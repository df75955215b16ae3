#include "ffi/cpu_site.h"

#include "ffi/system.h"

namespace mpk {

// Most slots of a GPU's plan go unused, and calloc never touches their pages.
CpuMailboxes::CpuMailboxes(const Plan& plan)
    : bytes(static_cast<char*>(std::calloc(plan.ranks, plan.mailbox_bytes)), std::free),
      faults(plan.ranks, kNoFault),
      ordinals(plan.ranks) {
  if (!bytes) Fail("cannot allocate ", plan.ranks, " mailboxes of ", plan.mailbox_bytes, " bytes");
}

CpuSeat CpuSite::Join(const Plan& plan, int64_t run, int ordinal) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<CpuMailboxes>& open = gathering_[run];
  if (!open) open = std::make_shared<CpuMailboxes>(plan);
  CpuSeat seat{open, open->arrived++};
  open->ordinals[seat.number] = ordinal;
  if (open->arrived == plan.ranks) gathering_.erase(run);
  return seat;
}

}  // namespace mpk
