"""One task's locals and the phases that fill them: what it tabulates in shared memory, and when."""

import math
from collections.abc import Sequence
from enum import Flag, auto
from functools import reduce
from operator import itemgetter, or_
from typing import NamedTuple

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import round_up
from jax_mpk.compiler.ir.bits import is_stored_bits
from jax_mpk.compiler.ir.dataflow import is_heavy
from jax_mpk.compiler.ir.dtypes import DType
from jax_mpk.compiler.ir.expr import TRUE, Expr, load
from jax_mpk.compiler.ir.graph import Node
from jax_mpk.compiler.ir.index import Index, Var, indices_of, sizes_of, variables
from jax_mpk.compiler.ir.relabel import digits
from jax_mpk.compiler.ir.rewrite import (
    Transform,
    distinct,
    loads,
    replace,
    substitute,
    walk,
)
from jax_mpk.compiler.ir.tasks import LATE_STEP, Buffer, Local, Mailbox, Phase
from jax_mpk.compiler.loops import LONG_LOOP, MIN_SHARING
from jax_mpk.compiler.passes.materialise.accesses import (
    polled_choices,
)
from jax_mpk.compiler.passes.materialise.homes import Homes
from jax_mpk.compiler.target import Target

_MAX_LOCALS = 64
_MAX_TABLES = 32  # of the parts that terms share
_LARGE_TABLE = 4096
MAX_UNSHARED_OPS = 4


class DoesNotFit(Exception):
    """The task cannot recompute `node`, or should not, and can be built once that has a stage of its own."""

    def __init__(self, node: Node) -> None:
        self.node = node


class _Needs(Flag):
    NOTHING = 0
    LOADS = auto()
    LATE_LOADS = auto()
    LOCALS = auto()


class Table(NamedTuple):
    """An expression in canonical variables, and where the original finds its value among them."""

    vars: tuple[Var, ...]
    expr: Expr
    indices: tuple[Index, ...]

    @property
    def size(self) -> int:
        return math.prod(sizes_of(self.vars))


class Prologue:
    def __init__(
        self, homes: Homes, target: Target, number: Var, level: int, source: str, own: Node | None
    ) -> None:
        self.target, self.number, self._is_heavy = target, number, own is not None and is_heavy(own)
        self._homes, self._level, self._source, self._own = homes, level, source, own
        self._sources: dict[Expr, str] = {}
        self._steps: dict[Local, int] = {}  # of the phase that fills each local
        self._tables: dict[Expr, Local] = {}
        self._local_bytes = self._table_bytes = 0
        self._too_long: set[Var] = set()
        self._prologue: list[Phase] = []

    def never_tabulate(self, var: Var) -> None:
        self._too_long.add(var)

    def local(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        parts: int = 1,
        op: str = "add",
        node: Node | None = None,
    ) -> Local:
        local = Local(name, tuple(shape), dtype, parts, op, node)
        reductions = [(other.nbytes, other.node) for other in self._steps if other.node]
        self._steps[local] = 0
        self._local_bytes += round_up(local.nbytes, CHUNK_BYTES)
        too_much = self._local_bytes > self.target.local_bytes or len(reductions) > _MAX_LOCALS
        if too_much and (others := [other for other in reductions if other[1] is not self._own]):
            _, largest = max(reversed(others), key=itemgetter(0))
            raise DoesNotFit(largest)
        return local

    @property
    def spare_bytes(self) -> int:
        return self.target.local_bytes - self._local_bytes

    def assign(
        self, vars: Sequence[Var], buffer: Buffer, indices: Sequence[Index], value: Expr, guard: Expr = TRUE
    ) -> None:
        """Adds a phase to the prologue. Its expressions are inlined already."""
        source, value = self._sources.get(value, self._source), self._prefetch_choices(value)
        step = self._step_after(*Phase(tuple(vars), buffer, tuple(indices), value, source, 0, guard).exprs)
        if step not in (0, LATE_STEP):
            value = self.prefetch(self._from_tables(value, step))
        if isinstance(buffer, Local):
            self._steps[buffer] = step
        self._prologue.append(Phase(tuple(vars), buffer, tuple(indices), value, source, step, guard))

    def sort(self, keys: Local, ordered: Local, count: int) -> None:
        """Adds a phase that leaves the `count` smallest keys at the start of `ordered`, and spoils `keys`."""
        rank, over, step = Var("j0", count), Var("r", keys.size), self._steps[keys] + 1
        self._steps[ordered], key = step, load(keys, [over.index])
        self._prologue.append(Phase((rank,), ordered, (rank.index,), key, self._source, step, over=over))

    def prefetch(self, expr: Expr, fewer_than: float = math.inf) -> Expr:
        """Moves the loads from memory to the task's start, where they all wait at the same time.

        A part with `fewer_than` values or more, such as an outer product, is made from smaller tables.
        """
        needs: dict[Expr, _Needs] = {}
        for part in walk(expr):
            own = _Needs.NOTHING
            if isinstance(part.attr, Local) or part.op == "symbol":
                own = _Needs.LOCALS
            elif part.op == "load":
                own = _Needs.LATE_LOADS if self._is_late(part) else _Needs.LOADS
            needs[part] = reduce(or_, map(needs.__getitem__, part.operands), own)

        def rule(part: Expr) -> Expr | None:
            if not part.reads:
                return part
            if needs[part] in (_Needs.LOADS, _Needs.LATE_LOADS) and self._too_long.isdisjoint(part.vars):
                is_spread = part.args and fewer_than < math.inf and self._table(part).size >= fewer_than
                return None if is_spread else self.tabulate(part)
            table = self._searched_table(part)
            return table and load(table.attr, [transform.index(index) for index in table.indices])

        transform = Transform(rule)
        return transform(expr)

    def _searched_table(self, access: Expr) -> Expr | None:
        """Receives a short sorted list whole, or each step of a search in it would be a trip to L2."""
        if not isinstance(access.attr, Mailbox) or not self._homes.is_sorted(access.attr):
            return None
        *row, place = access.indices
        rank = Var("rank", access.attr.shape[-1])
        if not all(self._too_long.isdisjoint(index.vars) and not index.reads for index in row):
            return None
        table = self.tabulate(load(access.attr, [*row, rank.index]))
        return table and substitute(table, {rank: place})

    def tabulate(self, expr: Expr, is_large: bool = False) -> Expr | None:
        """A load of a local that holds every value of `expr` in this task, if there is room for one."""
        table, most = self._table(expr), self.target.tuning.table_bytes * (1 + is_large)
        if table.expr not in self._tables:
            exact = expr.attr.dtype if expr.op == "load" else expr.attr if expr.op == "round" else expr.dtype
            nbytes = round_up(table.size * exact.itemsize, CHUNK_BYTES)
            if nbytes > min(most, self.spare_bytes, 2 * most - self._table_bytes):
                return None
            self._table_bytes += nbytes
            local = self.local(f"table{len(self._tables)}", sizes_of(table.vars), exact)
            self._tables[table.expr], self._sources[table.expr] = local, self._sources.get(expr, self._source)
            self.assign(table.vars, local, indices_of(table.vars), table.expr)
        return load(self._tables[table.expr], table.indices)

    def hoisted(self, expr: Expr, terms: int, over: Var | None = None) -> Expr:
        """Computes once, in tables, the parts that many of a long loop's terms share."""

        def rule(part: Expr) -> Expr | None:
            if not part.reads or isinstance(part.attr, Local) or len(self._tables) >= _MAX_TABLES:
                return part
            is_load = part.op == "load" or is_stored_bits(part)
            count = self._table(part).size if is_load else distinct(part, self.number)
            if MIN_SHARING * count <= terms and self._too_long.isdisjoint(part.vars):
                arrays = [access.attr for access in loads(part)]
                if over and over not in part.vars and not any(isinstance(a, Mailbox) for a in arrays):
                    return part  # it leaves the inner loop anyway
                is_at_hand = all(isinstance(array, Local) for array in arrays)
                if is_at_hand and len(walk(part)) <= MAX_UNSHARED_OPS:
                    return part
                if table := self.tabulate(part, is_large=not self._is_heavy):
                    return table
            if part.op == "load" and (table := self._spanning_table(part, terms)):
                return table
            # Bits must come from their argument itself.
            return part if is_stored_bits(part) and not any(i.reads for i in part.args[0].indices) else None

        return Transform(rule)(expr) if terms >= LONG_LOOP * self.target.threads else expr

    def _spanning_table(self, access: Expr, terms: int) -> Expr | None:
        """Receives whole the axes that an access moves along, where no smaller table can follow it."""
        if not isinstance(access.attr, Mailbox) or not self._too_long.isdisjoint(access.vars):
            return None
        whole, moving = list(access.indices), dict[Var, Index]()
        for axis, index in enumerate(access.indices):
            if index.vars - {self.number}:
                var = Var(f"span{axis}", access.attr.shape[axis])
                whole[axis], moving[var] = var.index, index
        if MIN_SHARING * math.prod(sizes_of(moving)) > terms:
            return None
        table = self.tabulate(load(access.attr, whole))
        return table and substitute(table, moving)

    def _prefetch_choices(self, expr: Expr) -> Expr:
        """Receives first the indices that choose among computed rows, which are then polled together."""
        choices = polled_choices(expr, self.number)
        if len(choices) < 2:
            return expr
        return replace(expr, {choice: self.tabulate(choice) or choice for choice in choices})

    def _from_tables(self, expr: Expr, step: int) -> Expr:
        """Loads the work on locals that an earlier step has tabulated, such as the keys of a ranking."""
        # The table that `expr` is about to fill is known already, but its step is still 0.
        filled = {done: local for done, local in self._tables.items() if 0 < self._steps[local] < step}
        forms = {(done.op, done.depth) for done in filled if done.op != "load"}

        def rule(part: Expr) -> Expr | None:
            table = self._table(part) if (part.op, part.depth) in forms else None
            return load(filled[table.expr], table.indices) if table and table.expr in filled else None

        return Transform(rule)(expr) if forms else expr

    def _table(self, expr: Expr) -> Table:
        indices = [index for part in walk(expr) for index in part.indices]
        # Ordering by stride makes neighbouring threads read neighbouring elements.
        order = dict.fromkeys(
            var
            for index in indices
            for atom, _ in index.terms
            for var in sorted(atom.vars, key=lambda v: v.name)
        )
        own = [var for var in order if var is not self.number and var in expr.vars]
        if expr.op != "load" and math.prod(sizes_of(own)) >= _LARGE_TABLE:
            # A test, as of a concatenation, may have named the innermost axis first.
            along = frozenset().union(*(access.indices[-1].vars for access in loads(expr) if access.indices))
            own.sort(key=along.__contains__)
        cut = digits(indices, own)
        expr = substitute(expr, cut.join)
        used = [var for var in cut.vars if var in expr.vars]
        canonical = variables("j", sizes_of(used))
        expr = substitute(expr, dict(zip(used, indices_of(canonical), strict=True)))
        return Table(canonical, expr, tuple(cut.part[var] for var in used))

    def _step_after(self, *exprs: Expr) -> int:
        steps = (
            self._steps[access.attr] + 1
            if isinstance(access.attr, Local)
            else LATE_STEP * self._is_late(access)
            for access in loads(*exprs)
        )
        return max(steps, default=0)

    def _is_late(self, access: Expr) -> bool:
        return self._is_heavy and self._homes.is_beside(access.attr, self._level)
