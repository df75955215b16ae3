"""Runs steps at the edges of their arrays and of shared memory, for compute-sanitizer to watch."""

import numpy as np
from support.decoding import tokens_at
from support.engines import compiled_step
from support.plans import MEDIUM, arguments, run_shared_step

from benchmarks.decoder import Decoder
from benchmarks.forms import Form, random_cache, random_weights
from benchmarks.spellings import host_draws

for position in (0, MEDIUM.capacity - 1, 2**31 - 1):
    run_shared_step(*arguments(position))

# The largest batch on a wide MLP, and sizes that leave a part of every tile empty.
for form, dtype, sizes in [
    (Form(weights="out_in"), "bfloat16", MEDIUM.replace(layers=1, batch=16, mlp_width=12288, capacity=999)),
    (
        Form(position="per_row"),
        "float32",
        MEDIUM.replace(layers=1, batch=3, width=200, mlp_width=328, capacity=77),
    ),
]:
    decoder, draw = Decoder(form, sizes), host_draws()
    step, weights = decoder.bind(random_weights(form, sizes, dtype, draw))
    inputs = decoder.inputs(tokens_at(0, sizes.batch, sizes.vocabulary), np.int32(sizes.capacity - 1))
    compiled_step(step)(weights, random_cache(form, sizes, dtype, draw, 0), inputs)
print("finished")
