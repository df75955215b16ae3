"""How far a float result may lie from XLA's. `compare`, `jax-mpk bench` and the tests judge by this."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# The relative error allowed in float32, against XLA at its highest matmul precision.
FLOAT32_TOLERANCE = 1e-4
# Narrow results of fewer values are judged together: on so few, XLA fails the factor of two against itself.
POOL = 1000


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def relative_error(values: np.ndarray, truth: np.ndarray) -> float:
    """It is infinite unless what is not finite in `truth` is the same in `values`."""
    values, truth = widened(values), widened(truth)
    finite = np.isfinite(truth)
    if not np.array_equal(values[~finite], truth[~finite], equal_nan=True):
        return np.inf
    size = float(np.linalg.norm(truth[finite]))
    return float(np.linalg.norm(values[finite] - truth[finite])) / max(size, 1e-300)


def narrow_tolerance(xla: np.ndarray, float32_run: np.ndarray, dtype: DTypeLike) -> float:
    """The relative error from a float32 run that is allowed in a narrower type.

    That is twice XLA's own, and at least two roundings. If XLA's has no bound it is NaN, which nothing meets.
    """
    error = relative_error(xla, float32_run)
    return max(2 * error, float(jnp.finfo(dtype).eps)) if np.isfinite(error) else np.nan
