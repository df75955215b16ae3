"""Tunix's models in the engine, and the engine as Tunix's rollout. Importing this imports Tunix."""

try:
    import tunix  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "tunix":
        raise
    raise ModuleNotFoundError(
        'jax_mpk.tunix needs Tunix: run `pip install ".[tunix]"` in your clone of jax_mpk.', name="tunix"
    ) from None

from .rollout import Rollout
from .step import step_model

__all__ = ["Rollout", "step_model"]
