// The step's entry point. The generated source defines `with_routine` before this.
#pragma once

#ifdef __CUDACC__
#include "cuda/entry.h"
#else
#include "cpu/entry.h"
#endif
