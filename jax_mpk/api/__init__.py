"""The transform that users call, and the JAX primitive behind it."""

from jax_mpk.api import transforms as transforms  # registers the primitive's rules
from jax_mpk.api.conversion import Converted, convert
from jax_mpk.api.tracing import Traced, trace
from jax_mpk.api.wrapper import megakernel

__all__ = ["Converted", "Traced", "convert", "megakernel", "trace"]
