// Compiles emitted source with the host's C++ compiler, and loads it.
#pragma once

#include <string>
#include <string_view>

#include "csrc/launch.h"

namespace mpk {

// The code stays loaded until the process ends.
CpuEntry LoadCpuKernel(std::string_view source);

// The first line of the compiler's `--version`.
std::string CpuCompilerVersion();

}  // namespace mpk
