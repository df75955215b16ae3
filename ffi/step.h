// What both back ends know about a step: its plan, its launch parameters and its faults.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "csrc/launch.h"

namespace mpk {

// Exported steps store their binary, so the launch contract is a stored format. It is csrc/launch.h, the
// calls' names and attributes (jax_mpk/runtime/custom_call.py), and how a GPU step is started: as `mpk_step`,
// in a cooperative launch. A change to any of these takes the next number, and the handlers go on running
// every earlier one. tests/ffi/exported/ keeps a step for each.
constexpr int kLaunchContract = 1;

// The custom call's attributes, less the binary.
struct Plan {
  std::string labels;  // one line for each stage
  int arch;            // 0 in a plan for the CPU
  int workers;
  int threads;
  int shared_bytes;
  std::string machine;       // what a binary for the CPU runs on
  int ranks = 1;             // that run it together
  size_t mailbox_bytes = 0;  // of each
};

constexpr char kUseFallback[] = "Pass fallback=True, or --fallback to the command, to use XLA's collectives";

// Process-wide. A timeout of 0 selects the back end's default.
void SetOptions(uint64_t timeout_ns, uint64_t chaos_seed);
uint64_t TimeoutNs(uint64_t default_ns);

// The bytes that a step receives: a LaunchHeader, then a pointer for each buffer.
class Launch {
 public:
  explicit Launch(size_t buffers);

  void Add(void* data) { words_.push_back(reinterpret_cast<uintptr_t>(data)); }
  void AddArena(void* data, size_t bytes);
  void AddPeers(PeersHeader header);
  LaunchHeader* Finish(unsigned* fault, uint64_t default_timeout_ns);

  size_t bytes() const { return words_.size() * sizeof(uint64_t); }
  void* arena() const { return arena_; }
  size_t arena_bytes() const { return arena_bytes_; }

 private:
  std::vector<uint64_t> words_;
  void* arena_ = nullptr;
  size_t arena_bytes_ = 0;
};

// The message for a fault word other than kNoFault.
std::string DescribeFault(const Plan& plan, unsigned fault);

// The message for the earliest of the ranks' fault words, which is the cause of the others.
std::string DescribeFaults(const Plan& plan, const std::vector<unsigned>& faults,
                           const std::vector<int>& ordinals);

// How many of those messages this process has made.
uint64_t FaultCount();

}  // namespace mpk
