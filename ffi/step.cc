#include "ffi/step.h"

#include <algorithm>
#include <atomic>
#include <new>

#include "ffi/system.h"

namespace mpk {
namespace {

static_assert(sizeof(void*) == sizeof(uint64_t) && sizeof(LaunchHeader) % sizeof(uint64_t) == 0);
constexpr size_t kHeaderWords = sizeof(LaunchHeader) / sizeof(uint64_t);
constexpr unsigned kFaultWorkerMask = (1u << kFaultStageShift) - 1;

std::atomic<uint64_t> chosen_timeout_ns{0};
std::atomic<uint64_t> chosen_chaos_seed{0};
std::atomic<uint64_t> described_faults{0};

std::string LabelOf(const Plan& plan, unsigned stage) {
  std::istringstream lines(plan.labels);
  std::string line;
  for (unsigned i = 0; i <= stage; ++i) {
    if (!std::getline(lines, line)) return "unnamed";
  }
  return line;
}

std::string StageOf(const Plan& plan, unsigned fault) {
  const unsigned stage = fault >> kFaultStageShift;
  return Concat("stage ", stage, " (", LabelOf(plan, stage), ")");
}

std::string Waiter(const Plan& plan, unsigned fault, unsigned first_worker) {
  return Concat("the task of ", StageOf(plan, fault), " on worker ",
                (fault & kFaultWorkerMask) - first_worker, " waited too long for its inputs");
}

std::string TimedOut(const std::string& cause) {
  ++described_faults;
  return Concat("a megakernel timed out: ", cause, ". That call's results, any caches donated to it, and ",
                "all that was computed from them are invalid. If the device is shared or runs under a "
                "sanitizer, raise the bound with ",
                "JAX_MPK_TIMEOUT_MS or jax_mpk.runtime.options(timeout_ms=...)");
}

}  // namespace

void SetOptions(uint64_t timeout_ns, uint64_t chaos_seed) {
  chosen_timeout_ns = timeout_ns;
  chosen_chaos_seed = chaos_seed;
}

uint64_t TimeoutNs(uint64_t default_ns) {
  const uint64_t timeout_ns = chosen_timeout_ns;
  return timeout_ns ? timeout_ns : default_ns;
}

Launch::Launch(size_t buffers) {
  words_.reserve(kHeaderWords + buffers + 1);
  words_.resize(kHeaderWords);
}

void Launch::AddArena(void* data, size_t bytes) {
  Add(data);
  arena_ = data;
  arena_bytes_ = bytes;
}

void Launch::AddPeers(PeersHeader header) {
  words_.push_back(header.launches);
  Add(header.mailbox);
}

LaunchHeader* Launch::Finish(unsigned* fault, uint64_t default_timeout_ns) {
  words_.reserve(words_.size() + 1);  // for the padding of a kernel parameter that is aligned to 16 bytes
  return new (words_.data()) LaunchHeader{TimeoutNs(default_timeout_ns), fault, chosen_chaos_seed};
}

std::string DescribeFault(const Plan& plan, unsigned fault) {
  return TimedOut(fault == kAlarmed ? "it ran behind a call that waited too long" : Waiter(plan, fault, 0));
}

uint64_t FaultCount() { return described_faults; }

std::string DescribeFaults(const Plan& plan, const std::vector<unsigned>& faults,
                           const std::vector<int>& ordinals) {
  const auto earliest = std::min_element(faults.begin(), faults.end());
  if (*earliest == kAlarmed) return TimedOut("one of its ranks waited too long, and ended the others");
  const int ordinal = ordinals[earliest - faults.begin()];
  const int who = *earliest & kFaultWorkerMask;
  if (who >= plan.ranks)
    return TimedOut(Concat("on device ", ordinal, ", ", Waiter(plan, *earliest, plan.ranks)));
  return TimedOut(Concat("rank ", who, " never reached ", StageOf(plan, *earliest), ", where device ",
                         ordinal, " waited for it"));
}

}  // namespace mpk
