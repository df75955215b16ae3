"""Measures decode steps of the models in jax_mpk.models, on random weights."""

from .bandwidth import read_bandwidth
from .parity import ParityError
from .timing import REPEATS, STEPS, Result, Timing, measure
from .workload import Workload

__all__ = ["REPEATS", "STEPS", "ParityError", "Result", "Timing", "Workload", "measure", "read_bandwidth"]
