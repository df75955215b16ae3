// Libraries that are looked up at run time, so that the build and the import need no CUDA.
#pragma once

#include <dlfcn.h>

#include "ffi/system.h"

namespace mpk {

// A function of a loaded library, with the signature that we declare for it.
template <typename Signature>
class Imported;

template <typename Result, typename... Arguments>
class Imported<Result(Arguments...)> {
 public:
  Imported(void* library, const char* name)
      : name_(name), function_(reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name))) {}

  bool exists() const { return function_ != nullptr; }

  Result operator()(Arguments... arguments) const {
    if (!function_) Fail("the installed CUDA libraries are too old: they lack ", name_);
    return function_(arguments...);
  }

 private:
  const char* name_;
  Result (*function_)(Arguments...);
};

}  // namespace mpk
