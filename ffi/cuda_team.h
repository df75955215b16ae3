// The GPUs that run one step together, and the mailboxes through which they write to each other.
#pragma once

#include <atomic>
#include <deque>
#include <optional>

#include "ffi/cuda_driver.h"
#include "ffi/step.h"

namespace mpk {

// One device's part in a call.
struct CudaRank {
  int ordinal;
  cuda::Stream stream;
};

// Its memory is never freed, since freeing waits for every device. A team outlives its step, and serves
// another.
class CudaTeam {
 public:
  // The ranks are in the order of their ordinals. Fails if one cannot write to another's memory.
  CudaTeam(const Plan& plan, const std::vector<CudaRank>& ranks);

  bool Consists(const std::vector<CudaRank>& ranks) const;
  std::vector<int> Ordinals() const;

  // While no rank launches. After a fault or a missed launch, waits for all and clears the mailboxes. It then
  // fails if nothing has reported that fault yet.
  void BeginRun(const std::vector<CudaRank>& ranks);

  // Counts a launch, and ends its parameters with the mailboxes. Gives its fault word, as the device sees it.
  unsigned* AddTo(Launch& launch, int ordinal);

  // Describes and forgets a fault.
  std::optional<std::string> TakeFault();

 private:
  struct Seat {
    int ordinal;
    cuda::Context context;
    cuda::FaultWord fault;
    char* mailbox;
    std::atomic<uint64_t> launches{0};
  };

  bool HasFault() const;

  const Plan& plan_;
  std::deque<Seat> seats_;
  bool needs_clearing_ = true;
};

}  // namespace mpk
