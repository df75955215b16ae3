"""The compiler: jaxpr, tensor IR, stages, tasks and events, schedule, source."""

from jax_mpk.compiler.importer import require_supported, unsupported_reason
from jax_mpk.compiler.pipeline import compile_jaxpr

__all__ = ["compile_jaxpr", "require_supported", "unsupported_reason"]
