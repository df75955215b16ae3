"""A softmax-weighted sum over the slots of a streamed cache."""

from jax_mpk.compiler.ops.attention.many_rows import tile_many_rows
from jax_mpk.compiler.ops.attention.match import match, normalise
from jax_mpk.compiler.ops.base import Matcher

MATCHER = Matcher(4, match, normalise, tile_many_rows)
