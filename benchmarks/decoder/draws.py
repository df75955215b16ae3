"""Sources of random arrays."""

import itertools
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, Any]
# Makes a random array, given its shape, its type, and its elements' mean and standard deviation.
Draw = Callable[[tuple[int, ...], Any, float, float], Any]

_POOL = 4_194_301  # a prime, so that no two rows of a weight are alike


def host_draws(seed: int = 0) -> Draw:
    """Draws with NumPy, which compiles nothing."""
    generator = np.random.default_rng(seed)

    def draw(shape: tuple[int, ...], dtype: Any, mean: float, spread: float) -> Any:
        values = generator.normal(mean, spread, shape)
        return jnp.asarray(
            (values.clip(-127, 127) if jnp.dtype(dtype).itemsize == 1 else values).astype(dtype)
        )

    return draw


@cache
def random_pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_POOL, np.float32)


def pool_offset(number: int) -> int:
    return number * 7919 % _POOL


@partial(jax.jit, static_argnums=(0, 1))
def from_pool(shape: tuple[int, ...], dtype: Any, pool: Any, offset: Any, mean: Any, spread: Any) -> Any:
    values = pool[(jnp.arange(math.prod(shape), dtype=jnp.uint32) + offset) % _POOL]
    return (values * spread + mean).astype(dtype).reshape(shape)


def device_draws() -> Draw:
    """Fills arrays on the device from one pool of random numbers, whatever their shapes."""
    pool, offsets = jnp.asarray(random_pool()), map(pool_offset, itertools.count())

    def draw(shape: tuple[int, ...], dtype: Any, mean: float, spread: float) -> Any:
        return from_pool(shape, jnp.dtype(dtype), pool, next(offsets), float(mean), float(spread))

    return draw


def stacked(draw: Draw, count: int) -> Draw:
    """Gives each array a first axis, of layers or of experts."""
    return lambda shape, *rest: draw((count, *shape), *rest)
