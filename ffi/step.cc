#include "ffi/step.h"

#include <atomic>
#include <new>

#include "ffi/system.h"

namespace mpk {
namespace {

static_assert(sizeof(void*) == sizeof(uint64_t) && sizeof(LaunchHeader) % sizeof(uint64_t) == 0);
constexpr size_t kHeaderWords = sizeof(LaunchHeader) / sizeof(uint64_t);

std::atomic<uint64_t> chosen_timeout_ns{0};
std::atomic<uint64_t> chosen_chaos_seed{0};

std::string LabelOf(const Plan& plan, unsigned stage) {
  std::istringstream lines(plan.labels);
  std::string line;
  for (unsigned i = 0; i <= stage; ++i) {
    if (!std::getline(lines, line)) return "unnamed";
  }
  return line;
}

}  // namespace

void SetOptions(uint64_t timeout_ns, uint64_t chaos_seed) {
  chosen_timeout_ns = timeout_ns;
  chosen_chaos_seed = chaos_seed;
}

Launch::Launch(size_t buffers) {
  // The spare word covers the padding of a kernel parameter that is aligned to 16 bytes.
  words_.reserve(kHeaderWords + buffers + 1);
  words_.resize(kHeaderWords);
}

void Launch::AddArena(void* data, size_t bytes) {
  Add(data);
  arena_ = data;
  arena_bytes_ = bytes;
}

LaunchHeader* Launch::Finish(unsigned* fault, uint64_t default_timeout_ns) {
  const uint64_t timeout_ns = chosen_timeout_ns;
  return new (words_.data())
      LaunchHeader{timeout_ns ? timeout_ns : default_timeout_ns, fault, chosen_chaos_seed};
}

std::string DescribeFault(const Plan& plan, unsigned fault) {
  const unsigned stage = fault >> kFaultStageShift, worker = fault & ((1u << kFaultStageShift) - 1);
  return Concat("a megakernel timed out: the task of stage ", stage, " (", LabelOf(plan, stage),
                ") on worker ", worker,
                " waited too long for its inputs. That call's results, and any caches donated to it, ",
                "are invalid. If the device is shared or runs under a sanitizer, raise the bound with ",
                "JAX_MPK_TIMEOUT_MS or jax_mpk.runtime.options(timeout_ms=...)");
}

}  // namespace mpk
