// Attention over a streamed cache, in each of its forms.
#pragma once

#include "cuda/head_attention.h"
#include "cuda/sliced_attention.h"
