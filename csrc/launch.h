// What a handler passes to a compiled step. The handlers and both back ends include this file.
// Exported steps rely on all of it: see kLaunchContract in ffi/step.h before changing anything.
#pragma once

namespace mpk {

// Every byte of the arena holds this before a launch: a slot that still does is unwritten.
constexpr unsigned char kUnwrittenByte = 0xFF;

// A fault word is kNoFault, or `stage << kFaultStageShift | worker` of the earliest stuck task.
constexpr unsigned kNoFault = 0xFFFFFFFFu;
constexpr int kFaultStageShift = 12;

// The launch parameters start with this. One pointer for each operand of the custom call follows,
// then one for each result. The last result is the arena.
struct LaunchHeader {
  unsigned long long timeout_ns;  // the bound on any one wait
  unsigned* fault;                // host memory; written only after a fault, until it is raised
  unsigned long long chaos_seed;  // nonzero in tests: perturbs timing and order
};

// In a step that several ranks run together, these words follow the arena's pointer, and then a pointer to
// each rank's mailbox, in any order. A mailbox starts as zeros, and lasts from one launch to the next.
struct PeersHeader {
  unsigned long long launches;  // that have used these mailboxes
  char* mailbox;                // this rank's own
};

// There, a fault word's worker is a rank that was waited for if it is below the number of ranks, and
// otherwise that number plus a worker.

// The word of a launch that was only ended by another: by another rank's, or by an earlier one.
constexpr unsigned kAlarmed = kNoFault - 1;

// A CPU step exports `mpk_work` with this type. Any number of threads may call it at once on the
// same parameters, and any one of them can finish the step alone. It returns when no task is left.
using CpuEntry = void (*)(const LaunchHeader* launch);

}  // namespace mpk
