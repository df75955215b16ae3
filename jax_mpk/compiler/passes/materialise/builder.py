"""Builds one task's phases: inlines light work, and tabulates in shared memory what cannot be inlined."""

import dataclasses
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
from jax_mpk.compiler.ir.dtypes import DType, compute_type, is_integer
from jax_mpk.compiler.ir.editor import levels_of
from jax_mpk.compiler.ir.expr import TRUE, Expr, load, round_to
from jax_mpk.compiler.ir.graph import Map, Node, Reduce, axes, body_at
from jax_mpk.compiler.ir.index import Index, Var, indices_of, sizes_of, variables
from jax_mpk.compiler.ir.keyed import keyed
from jax_mpk.compiler.ir.relabel import digits, merge
from jax_mpk.compiler.ir.rewrite import (
    Bindings,
    LoadRule,
    Rewriter,
    Transform,
    distinct,
    loads,
    replace,
    substitute,
    walk,
)
from jax_mpk.compiler.ir.tasks import LATE_STEP, Buffer, Local, Mailbox, Phase, Stage
from jax_mpk.compiler.ir.traversal import Memo
from jax_mpk.compiler.loops import LONG_LOOP, MIN_SHARING
from jax_mpk.compiler.ops.base import Anchor, Call
from jax_mpk.compiler.passes.materialise.accesses import (
    gathers_each_term,
    polled_choices,
    polls_beside_strided_loads,
)
from jax_mpk.compiler.passes.materialise.blocks import blockwise
from jax_mpk.compiler.passes.materialise.homes import Homes
from jax_mpk.compiler.passes.materialise.keyed import Pass, one_pass, parts_of
from jax_mpk.compiler.passes.materialise.repeats import Repeats
from jax_mpk.compiler.passes.materialise.spreading import Spreading, along_rows, by_memory
from jax_mpk.compiler.target import Target

_MAX_INLINED = 600  # loads opened for one stage; this bounds its code
_MAX_LOCALS = 64
_MAX_TABLES = 32  # of the parts that terms share
_MAX_LOADER_OPS = 32
_MIN_SHARING_ROWS = 8
_MAX_UNSHARED_OPS = 4
_LARGE_TABLE = 4096


class DoesNotFit(Exception):
    """The task cannot recompute `node`, or should not, and can be built once that has a stage of its own."""

    def __init__(self, node: Node) -> None:
        self.node = node


class _Needs(Flag):
    NOTHING = 0
    LOADS = auto()
    LATE_LOADS = auto()
    LOCALS = auto()


class _Table(NamedTuple):
    """An expression in canonical variables, and where the original finds its value among them."""

    vars: tuple[Var, ...]
    expr: Expr
    indices: tuple[Index, ...]

    @property
    def size(self) -> int:
        return math.prod(sizes_of(self.vars))


class TaskBuilder:
    """`number` counts the stage's tasks, and `own` is the node that the stage is there to compute."""

    def __init__(
        self, homes: Homes, target: Target, number: Var, level: int, source: str, own: Node | None = None
    ) -> None:
        self.target, self.number, self._is_heavy = target, number, own is not None and is_heavy(own)
        self._homes, self._level, self._source, self._own = homes, level, source, own
        self._inlined = Memo(self._recompute, lambda access: levels_of(access.attr.body))
        self._sources: dict[Expr, str] = {}
        self._steps: dict[Local, int] = {}  # of the phase that fills each local
        self._tables: dict[Expr, Local] = {}
        self._reductions: dict[Expr, Expr] = {}  # a load of each one's local, over its table's variables
        self._repeats, self._loaded = Repeats(target, homes.cell_bytes), set[Expr]()
        self._local_bytes = self._table_bytes = 0
        self._too_long: set[Var] = set()
        self._prologue: list[Phase] = []
        self._epilogue: list[Phase] = []

    def finish(self, kind: str, workers: int, call: Call | None = None) -> Stage:
        if repeated := self._repeats.costliest(self.number.size, workers, self._own):
            raise DoesNotFit(repeated)
        phases = tuple(self._prologue), call, tuple(self._epilogue)
        return Stage(kind, self._source, self._level, self.number, workers, tuple(self._steps), *phases)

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

    def inline(self, expr: Expr) -> Expr:
        """`expr`, loading only from buffers."""
        return Rewriter({}, self._on_load)(expr)

    def for_loaders(self, expr: Expr) -> Expr:
        """`expr`, loading only from device memory: the loaders run before the task's locals exist."""

        def on_load(access: Expr) -> Expr:
            inlined = self._on_load(access)
            if not self._homes.is_loaded(access.attr, self._level):
                needs_locals = any(isinstance(inner.attr, Local) for inner in loads(inlined))
                if needs_locals or len(walk(inlined)) > _MAX_LOADER_OPS:
                    raise DoesNotFit(access.attr)
            return inlined

        return Rewriter({}, on_load)(expr)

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

    def add_epilogue(
        self,
        anchor: Anchor,
        vars: tuple[Var, ...],
        bindings: Bindings,
        read_sums: LoadRule,
        owned: Expr = TRUE,
    ) -> None:
        """`read_sums` turns each load of the operation into one of the locals that its primitive fills."""
        move = Rewriter(bindings, read_sums)
        value, indices = (
            self.prefetch(self.inline(move(anchor.value))),
            tuple(map(move.index, anchor.indices)),
        )
        for buffer, at, stored in self._homes.destinations(anchor.output, indices, value):
            self._epilogue.append(Phase(vars, buffer, at, stored, anchor.output.source, 0, owned))

    def assign_last(self, vars: Sequence[Var], buffer: Buffer, indices: Sequence[Index], value: Expr) -> None:
        """Adds a phase to the end of the epilogue, where it delays no hand-off."""
        self._epilogue.append(Phase(tuple(vars), buffer, tuple(indices), value, self._source))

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
                if is_at_hand and len(walk(part)) <= _MAX_UNSHARED_OPS:
                    return part
                if table := self.tabulate(part, is_large=not self._is_heavy):
                    return table
            # Bits must come from their argument itself.
            return part if is_stored_bits(part) and not any(i.reads for i in part.args[0].indices) else None

        return Transform(rule)(expr) if terms >= LONG_LOOP * self.target.threads else expr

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

    def _table(self, expr: Expr) -> _Table:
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
        return _Table(canonical, expr, tuple(cut.part[var] for var in used))

    def _on_load(self, access: Expr) -> Expr:
        node = access.attr
        if not isinstance(node, Node):
            return access
        self._repeats.note_reader(next((each.attr for each in self._inlined.unfinished[-1:]), None), node)
        if node is self._own or not self._homes.is_loaded(node, self._level):
            value = self._inlined(access)
        else:
            value = load(self._homes.buffer(node), access.indices)
            if access not in self._loaded and self._too_long.isdisjoint(access.vars):
                self._loaded.add(access)
                self._repeats.note_elements(node, distinct(access, self.number))
        if isinstance(node, Map | Reduce):
            self._sources[value] = node.source
        return value

    def _recompute(self, access: Expr) -> Expr:
        node = access.attr
        if access.is_tangled and node is not self._own:
            raise DoesNotFit(node)
        if self._inlined.begun > _MAX_INLINED:
            others = [other.attr for other in self._inlined.unfinished if other.attr is not self._own]
            if others:
                raise DoesNotFit(others[len(others) // 2])
        value = body_at(access, node.body, self._on_load) if isinstance(node, Map) else self._reduce(access)
        if isinstance(node, Map) and self._too_long.isdisjoint(access.vars):
            self._repeats.note_elements(node, count := distinct(access, self.number), count)
        return round_to(value, node.dtype) if node.is_rounded else value

    def _reduce(self, access: Expr) -> Expr:
        node, target, table = access.attr, self.target, self._table(access)
        assert isinstance(node, Reduce)
        # A few integers, such as the chosen experts, are often read one by one.
        is_few = (
            not access.vars and is_integer(node.dtype) and node.size * node.length <= target.tuning.task_terms
        )
        if is_few or table.size > node.size or not self._too_long.isdisjoint(access.vars):
            whole = variables("j", node.shape)
            table = _Table(whole, load(node, indices_of(whole)), access.indices)
        if table.expr not in self._reductions:
            over, parts = merge(node.over, "r")
            is_repeated = self.number.size * table.size > 2 * node.size
            if keyed_pass := one_pass(node, table.vars, table.expr.indices, over, parts, target):
                found, terms = self._reduce_by_keys(node, table, keyed_pass, is_repeated), keyed_pass.terms
            else:
                found, terms = (
                    self._reduce_rows(node, table, over, parts, is_repeated),
                    table.size * over.size,
                )
            self._reductions[table.expr] = found
            self._repeats.note_elements(node, table.size, terms)
        return substitute(self._reductions[table.expr], dict(zip(table.vars, table.indices, strict=True)))

    def _reduce_rows(
        self, node: Reduce, table: _Table, over: Var, parts: Bindings, is_repeated: bool
    ) -> Expr:
        target, dtype, terms = self.target, compute_type(node.dtype), table.size * over.size
        is_wasteful = is_repeated or (2 * self.number.size < target.workers and table.size > 1)
        is_too_big = table.size * dtype.itemsize > target.local_bytes // 4
        is_too_slow = terms > target.tuning.repeated_terms and (is_wasteful or keyed(node) is not None)
        if node is not self._own and (is_too_big or is_too_slow):
            raise DoesNotFit(node)
        bindings = dict(zip(axes(node.shape), table.expr.indices, strict=True)) | dict(parts)
        body = Rewriter(bindings, self._on_load)(node.body)
        if table.size >= _MIN_SHARING_ROWS:
            body = self._share_among_rows(body, table.vars, over)
        is_many = is_wasteful and terms > target.tuning.whole_reduction
        if is_many and node is not self._own and gathers_each_term(body, over):
            raise DoesNotFit(node)
        if terms <= target.threads and polls_beside_strided_loads(body, over):
            body = self.prefetch(body)
        body = self.hoisted(self._prefetch_choices(body), terms, over)
        if step := self._step_after(body):
            body = self.prefetch(self._from_tables(body, step))
        spreading = by_memory(table.vars, over, body, self.number, target)
        return load(self._combine(node.op, dtype, spreading, node.source, node), indices_of(spreading.rows))

    def _reduce_by_keys(self, node: Reduce, table: _Table, own: Pass, is_repeated: bool) -> Expr:
        if is_repeated and own.terms > self.target.tuning.repeated_terms and node is not self._own:
            raise DoesNotFit(node)
        inline, dtype = Rewriter({}, self._on_load), compute_type(node.dtype)
        value, guard, indices = inline(own.value), inline(own.guard), tuple(map(inline.index, own.indices))
        name, parts = self._numbered(node.op), parts_of(node.op, dtype, self.target)
        local = self.local(name, sizes_of(table.vars), dtype, parts, node.op, node)
        phase = Phase(own.vars, local, indices, value, node.source, 0, guard, is_keyed=True)
        step = self._steps[local] = self._step_after(*phase.exprs)
        self._prologue.append(dataclasses.replace(phase, step=step))
        return load(local, indices_of(table.vars))

    def reduction(self, op: str, dtype: DType, rows: Sequence[Var], over: Var, body: Expr) -> Local:
        """Adds a phase to the prologue that combines an inlined `body`."""
        return self._combine(op, dtype, along_rows(rows, over, body, self.target), self._source)

    def _combine(self, op: str, dtype: DType, own: Spreading, source: str, node: Node | None = None) -> Local:
        """Only a `node` can be evicted."""
        rows, over, body, spread = own
        local = self.local(
            self._numbered(op), sizes_of(rows), dtype, spread.parts(self.target.threads), op, node
        )
        step = self._steps[local] = self._step_after(body)
        self._prologue.append(
            Phase(rows, local, indices_of(rows), body, source, step, over=over, spread=spread)
        )
        return local

    def _share_among_rows(self, body: Expr, rows: Sequence[Var], over: Var) -> Expr:
        """Computes once the work that is the same for every row of a reduction, as for a histogram's bins."""

        def rule(part: Expr) -> Expr | None:
            if over not in part.vars or not part.reads:
                return part
            is_costly = len(walk(part)) > _MAX_UNSHARED_OPS
            if part.vars.isdisjoint(rows):
                return (is_costly and self.tabulate(part)) or part
            shared = blockwise(part, rows[-1]) if is_costly else None
            table = shared and self.tabulate(shared.value)
            return substitute(table, {shared.block: shared.block_of_row}) if shared and table else None

        return Transform(rule)(body)

    def _numbered(self, name: str) -> str:
        return f"{name}{sum(local.name.startswith(name) for local in self._steps)}"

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
