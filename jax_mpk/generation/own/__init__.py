"""A user's own step, with its own cache, as a model for the engine."""

from .model import StepModel

__all__ = ["StepModel"]
