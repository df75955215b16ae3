// The step's entry point. The generated source defines `with_routine` before this.
#pragma once

#ifndef __CUDACC__
#include "cpu/entry.h"
#elif MPK_IS_IN_UNIT(0)
#include "cuda/entry.h"
#endif
