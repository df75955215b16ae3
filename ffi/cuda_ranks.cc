#include "ffi/cuda_ranks.h"

#include <algorithm>

namespace mpk {
namespace {

// Longer than for one GPU: XLA may hold a rank up while it sets up a library or a collective.
constexpr uint64_t kDefaultTimeoutNs = 30'000'000'000;

// Only a step that has run before knows which devices to expect.
std::string DescribeAbsence(const std::vector<CudaRank>& present, size_t ranks, const CudaTeam* last) {
  std::string came, absent;
  for (const CudaRank& rank : present) came += Concat(came.empty() ? "" : ", ", rank.ordinal);
  for (const int ordinal : last ? last->Ordinals() : std::vector<int>()) {
    if (std::none_of(present.begin(), present.end(), [&](auto& rank) { return rank.ordinal == ordinal; }))
      absent += Concat(absent.empty() ? "" : ", ", ordinal);
  }
  return Concat("a megakernel timed out: ", absent.empty() ? "a rank" : "GPU " + absent,
                " never arrived. Of ", ranks, " ranks, only those on GPU ", came,
                " called it. All must be devices of this process. ", kUseFallback);
}

}  // namespace

void CudaRanks::Run(CudaSite& site, int64_t run, CudaRank rank, Launch& launch) {
  std::unique_lock lock(site.mutex_);
  CudaSite::Joined joined = site.latest_[rank.ordinal];
  lock.unlock();
  if (!joined.team || joined.run != run) {
    joined = {run, Meet(site, run, rank, joined.team)};
    lock.lock();
    site.latest_[rank.ordinal] = joined;
    lock.unlock();
  }
  unsigned* const fault = joined.team->AddTo(launch, rank.ordinal);
  kernel_.Start(rank.stream, launch, fault, kDefaultTimeoutNs);
}

std::shared_ptr<CudaTeam> CudaRanks::Meet(CudaSite& site, int64_t run, CudaRank rank,
                                          std::shared_ptr<CudaTeam> last) {
  kernel_.Prepare(rank.stream);
  const size_t ranks = kernel_.plan().ranks;
  return site.meetings_.Join(
      run, rank, ranks, TimeoutNs(kDefaultTimeoutNs), [&](auto& present) { return TeamOf(present, last); },
      [&](auto& present) { return DescribeAbsence(present, ranks, last.get()); });
}

std::shared_ptr<CudaTeam> CudaRanks::TeamOf(std::vector<CudaRank> ranks, std::shared_ptr<CudaTeam> team) {
  std::sort(ranks.begin(), ranks.end(), [](auto& a, auto& b) { return a.ordinal < b.ordinal; });
  const std::lock_guard lock(mutex_);
  if (!team || !team->Consists(ranks)) {
    const auto is_spare = [&](auto& other) { return other.use_count() == 1 && other->Consists(ranks); };
    const auto spare = std::find_if(teams_.begin(), teams_.end(), is_spare);
    team = spare != teams_.end() ? *spare
                                 : teams_.emplace_back(std::make_shared<CudaTeam>(kernel_.plan(), ranks));
  }
  team->BeginRun(ranks);
  return team;
}

std::vector<std::string> CudaRanks::TakeFaults() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> faults;
  for (const auto& team : teams_) {
    if (std::optional<std::string> fault = team->TakeFault()) faults.push_back(std::move(*fault));
  }
  return faults;
}

}  // namespace mpk
