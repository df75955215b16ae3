"""Matrices that meet every case of the lossless format."""

import jax.numpy as jnp
import numpy as np


def bits_of(array):
    return np.asarray(array).view(np.uint16)


def awkward(*shape, seed=0):
    """Bell-shaped, with dead and large rows and columns, zeros, and blocks of one, two and many escapes."""
    generator, (rows, columns) = np.random.default_rng(seed), shape[-2:]
    weights = 0.02 * generator.standard_normal(shape, np.float32)
    weights *= generator.choice([1, 0, 2.0**-40, 2.0**9], (*shape[:-2], rows, 1), p=[0.94, 0.02, 0.02, 0.02])
    weights *= generator.choice(
        [1, 0, 2.0**-30, 2.0**7], (*shape[:-2], 1, columns), p=[0.94, 0.02, 0.02, 0.02]
    )
    weights *= generator.choice([1, 2.0**-20, 0], shape, p=[0.9975, 0.0015, 0.001])
    return weights.astype(jnp.bfloat16)
