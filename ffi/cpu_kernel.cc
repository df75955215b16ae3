#include "ffi/cpu_kernel.h"

#include <algorithm>
#include <cstring>

#include "ffi/cpu_library.h"
#include "ffi/cpu_pool.h"
#include "ffi/system.h"

namespace mpk {

// Generous, because the system may take a core away for a long time, or page the weights in.
constexpr uint64_t kDefaultTimeoutNs = 120'000'000'000;

CpuKernel::CpuKernel(Plan plan, std::string_view binary)
    : plan_(std::move(plan)),
      threads_(std::clamp(UsableCores() / plan_.ranks, 1, plan_.workers)),
      entry_(LoadCpuLibrary(binary, plan_.machine)) {}

void CpuKernel::Work(Launch& launch, unsigned* fault) const {
  if (launch.arena_bytes() > 0) std::memset(launch.arena(), kUnwrittenByte, launch.arena_bytes());
  RunOnThreads(entry_, launch.Finish(fault, kDefaultTimeoutNs), threads_);
}

void CpuKernel::Run(Launch& launch) const {
  unsigned fault = kNoFault;  // one for each call, so that concurrent callers never see each other's
  Work(launch, &fault);
  if (fault != kNoFault) Fail(DescribeFault(plan_, fault));
}

void CpuKernel::RunAsRank(const CpuSeat& seat, Launch& launch) const {
  CpuMailboxes& all = *seat.mailboxes;
  const auto mailbox = [&](int number) { return all.bytes.get() + number * plan_.mailbox_bytes; };
  launch.AddPeers({0, mailbox(seat.number)});
  for (int number = 0; number < plan_.ranks; ++number) launch.Add(mailbox(number));
  Work(launch, &all.faults[seat.number]);
  if (all.faults[seat.number] == kNoFault) return;
  std::vector<unsigned> faults;
  for (const unsigned& fault : all.faults) faults.push_back(__atomic_load_n(&fault, __ATOMIC_ACQUIRE));
  Fail(DescribeFaults(plan_, faults, all.ordinals));
}

}  // namespace mpk
