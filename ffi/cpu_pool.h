// The threads that stand in for SMs on the CPU.
#pragma once

#include "csrc/launch.h"

namespace mpk {

// The cores that affinity and the container's quota allow, or JAX_MPK_CPU_THREADS.
int UsableCores();

// Runs `entry` on the calling thread and on at most `threads - 1` others, and waits for all that entered.
// While another caller has the pool, the calling thread does the step alone.
void RunOnThreads(CpuEntry entry, const LaunchHeader* launch, int threads);

}  // namespace mpk
