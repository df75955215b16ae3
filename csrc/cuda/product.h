// Every form of product.
#pragma once

#include "cuda/held_product.h"
#include "cuda/narrow_product.h"
#include "cuda/wide_product.h"
