// Every form of product.
#pragma once

#include "cuda/held_product.h"
#include "cuda/narrow_product.h"
#include "cuda/warpgroup_product.h"
#include "cuda/wide_product.h"

namespace mpk {

// For a task whose rows are chosen in the step, and which may get none.
template <class Form>
struct Grouped : Form {
  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    if (__any_sync(~0u, Routine::has_work(w, addresses, task)))
      Form::template stream<Routine>(w, addresses, task);
  }
};

}  // namespace mpk
