// The XLA FFI handlers with which a program asks Python something. See jax_mpk/runtime/host_call.py.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Handler MpkCpuPost, MpkCpuCollect;
extern "C" XLA_FFI_Handler MpkCudaPrepareToPost, MpkCudaPost, MpkCudaCollect;
