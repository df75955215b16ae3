"""One part of attention's keys, with its query."""

from typing import NamedTuple

from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.ir.dtypes import DType
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Change
from jax_mpk.compiler.ir.index import Var


class KeyPart(NamedTuple):
    k: Var
    query: Expr  # over g, m, k
    query_dtype: DType  # float32 where no narrow type is exact, or fits the layout
    stream: Stream  # over g, s, k

    @property
    def slot_bytes(self) -> int:
        return self.k.size * self.stream.dtype.itemsize

    def changed(self, change: Change) -> "KeyPart":
        return self._replace(query=change(self.query), stream=self.stream.mapped(change))
