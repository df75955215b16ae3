"""The reductions that read a softmax's scores, as the matcher finds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jax_mpk.compiler.algebra.contraction import (
    ONE,
    product_of,
)
from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.ir.dtypes import F32, DType
from jax_mpk.compiler.ir.expr import Expr, all_of, select
from jax_mpk.compiler.ir.graph import Reduce
from jax_mpk.compiler.ir.index import Index, Var, constant
from jax_mpk.compiler.ops.attention.softmax import (
    ZERO,
    Term,
    clauses,
    excludes,
    where_nonzero,
)


@dataclass(eq=False)
class Use:
    """A reduction over the slots. Fields marked (own) are over its own axes."""

    node: Reduce
    score: Expr  # over g, m, s
    at: tuple[Index, Index]  # g and m (own)
    term: Term | None = None  # (own); a maximum has none
    conditions: Sequence[Expr] = ()  # over g, m, s: where the term is not replaced by 0
    weights: Sequence[Expr] = ()  # over g, m, s
    value: Stream | None = None  # over g, s, v
    value_scales: Sequence[Expr] = ()  # over g, m, s
    value_factor: Expr = ONE  # (own)
    weight_dtype: DType = F32
    v: Var = field(default_factory=lambda: Var("v", 1))
    at_v: Index = field(default_factory=lambda: constant(0))  # (own)

    @property
    def gates(self) -> list[Expr]:
        """The term is 0 wherever one of these fails."""
        return clauses([*self.conditions, *map(where_nonzero, self.weights)])

    def weight(self, score: Expr) -> Expr:
        """What multiplies `exp(score - top)`."""
        needed = [condition for condition in clauses(self.conditions) if not excludes(score, [condition])]
        return select(all_of(needed), product_of([*self.value_scales, *self.weights]), ZERO)


@dataclass
class Softmax:
    """The uses that one Attention node serves."""

    score: Expr
    weighted: Use
    others: list[Use]
    share: Expr | None = None  # the weight of its sums that have no values
