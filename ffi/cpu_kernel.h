// A step compiled for the CPU.
#pragma once

#include "ffi/cpu_site.h"

namespace mpk {

class CpuKernel {
 public:
  CpuKernel(Plan plan, std::string_view binary);

  // Fails if the step times out.
  void Run(Launch& launch) const;
  void RunAsRank(const CpuSeat& seat, Launch& launch) const;

  const Plan& plan() const { return plan_; }

 private:
  void Work(Launch& launch, unsigned* fault) const;

  const Plan plan_;
  const int threads_;
  const CpuEntry entry_;
};

}  // namespace mpk
