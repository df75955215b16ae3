// A step that several GPUs of this process run together.
#pragma once

#include <list>

#include "ffi/cuda_kernel.h"
#include "ffi/cuda_team.h"
#include "ffi/meetings.h"

namespace mpk {

// One custom call of one executable, which all of its devices share. No other has its mailboxes.
class CudaSite {
  friend class CudaRanks;

  struct Joined {
    int64_t run;
    std::shared_ptr<CudaTeam> team;
  };

  Meetings<CudaRank, std::shared_ptr<CudaTeam>> meetings_;
  std::mutex mutex_;
  std::map<int, Joined> latest_;  // by ordinal
};

class CudaRanks {
 public:
  CudaRanks(Plan plan, std::string_view cubin) : kernel_(std::move(plan), cubin) {}

  const Plan& plan() const { return kernel_.plan(); }
  void Prepare(cuda::Stream stream) { kernel_.Prepare(stream); }

  // Called on a thread for each rank. The first launch of a run waits until all ranks have loaded the kernel
  // and come this far, since loading on one GPU may wait for a kernel that spins on another.
  void Run(CudaSite& site, int64_t run, CudaRank rank, Launch& launch);

  std::vector<std::string> TakeFaults();

 private:
  std::shared_ptr<CudaTeam> Meet(CudaSite& site, int64_t run, CudaRank rank, std::shared_ptr<CudaTeam> last);
  std::shared_ptr<CudaTeam> TeamOf(std::vector<CudaRank> ranks, std::shared_ptr<CudaTeam> last);

  CudaKernel kernel_;
  std::mutex mutex_;
  std::list<std::shared_ptr<CudaTeam>> teams_;  // one that no site holds is spare
};

}  // namespace mpk
