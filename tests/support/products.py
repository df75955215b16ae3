"""Random products whose results are exact."""

import jax.numpy as jnp
import numpy as np


def draw_product(generator, rows, depths, widths):
    """A function, its arguments and its result. Small integers make every order of the sums exact."""
    rows, groups = generator.choice(rows), generator.choice([1, 1, 1, 3])
    depth = generator.choice(depths)
    width = generator.choice([width if width * depth < 6 << 20 else 512 for width in widths])
    k_major, is_gated = generator.random(2) < 0.5
    dtype = jnp.dtype(generator.choice(["bfloat16", "float16"]))
    x = generator.integers(-2, 3, (groups, rows, depth))
    weight = generator.integers(-2, 3, (groups, width * (1 + is_gated), depth))

    def finish(sums, module):
        return module.maximum(*module.split(sums, 2, -1)) if is_gated else sums

    def product(x, weight):
        spelling = "gmk,gnk->gmn" if k_major else "gmk,gkn->gmn"
        return finish(jnp.einsum(spelling, x, weight, preferred_element_type="float32"), jnp)

    expected = finish(x.astype(np.float32) @ weight.astype(np.float32).swapaxes(1, 2), np)
    return product, (x.astype(dtype), (weight if k_major else weight.swapaxes(1, 2)).astype(dtype)), expected
