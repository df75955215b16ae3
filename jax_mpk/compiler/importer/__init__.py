"""The import pass: from a jaxpr to the tensor IR.

`steps` flattens the jaxpr, `support` refuses what has no rule, `folding` has XLA evaluate small
constant work, and `build` applies the rules, which are in `rules/`.
"""

from jax_mpk.compiler.importer.build import import_jaxpr
from jax_mpk.compiler.importer.support import require_supported, unsupported_reason

__all__ = ["import_jaxpr", "require_supported", "unsupported_reason"]
