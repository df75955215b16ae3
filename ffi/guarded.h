#pragma once

#include "ffi/system.h"
#include "xla/ffi/api/ffi.h"

namespace mpk {

// No exception may cross into XLA.
template <typename Body>
xla::ffi::Error Guarded(Body body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::exception& error) {
    return xla::ffi::Error(xla::ffi::ErrorCode::kFailedPrecondition, Concat("jax_mpk: ", error.what()));
  }
}

}  // namespace mpk
