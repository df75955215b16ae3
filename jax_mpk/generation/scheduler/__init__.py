"""From a budget of tokens to a batch. No JAX."""

from .batch import Batch, Entry, RequestState
from .costs import Costs, Shapes
from .scheduler import MOST_IN_FLIGHT, Budget, Scheduler

__all__ = ["MOST_IN_FLIGHT", "Batch", "Budget", "Costs", "Entry", "RequestState", "Scheduler", "Shapes"]
