// The XLA FFI handlers of the custom call.
#pragma once

#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Handler MpkCpuInstantiate, MpkCpuExecute;
extern "C" XLA_FFI_Handler MpkCudaInstantiate, MpkCudaInitialize, MpkCudaExecute;

namespace mpk {

// Describes and forgets every GPU fault that no call has reported yet.
std::vector<std::string> TakeFaults();

}  // namespace mpk
