"""A state that is read once, summed over, and replaced in its own memory."""

from jax_mpk.compiler.ops.base import Matcher
from jax_mpk.compiler.ops.recurrence.match import match

MATCHER = Matcher(8, match)
