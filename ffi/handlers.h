// The XLA FFI handlers of the custom call.
#pragma once

#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Handler MpkCpuInstantiate, MpkCpuExecute;
extern "C" XLA_FFI_Handler MpkCudaInstantiate, MpkCudaInitialize, MpkCudaExecute;
extern "C" XLA_FFI_Handler MpkRanksInstantiate, MpkRanksInitialize, MpkRanksExecute;

namespace mpk {

// What XLA must know of a type before it keeps one for a handler.
struct StateType {
  XLA_FFI_TypeId* id;
  const XLA_FFI_TypeInfo* info;
};
StateType CpuSiteType();
StateType CudaSiteType();

// Describes and forgets every GPU fault that no call has reported yet.
std::vector<std::string> TakeFaults();

}  // namespace mpk
