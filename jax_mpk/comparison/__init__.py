"""`compare`: whether a step gives XLA's results as one kernel, and how long it takes either way."""

from jax_mpk.comparison.summary import Comparison, compare

__all__ = ["Comparison", "compare"]
