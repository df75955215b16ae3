// Compiles emitted source to a cubin. NVRTC is loaded on first use, and needs no GPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace mpk {

struct Cubin {
  std::string image;
  std::string log;  // includes the assembler's report of registers and spills
};

// The paths or library names to try, in order.
void SetNvrtcCandidates(std::vector<std::string> candidates);

// `arch` is the compute capability, as in 90.
Cubin CompileCuda(std::string_view source, int arch);

std::string NvrtcVersion();

}  // namespace mpk
