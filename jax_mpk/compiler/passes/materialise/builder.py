"""Builds one task's phases: inlines light work, and tabulates in shared memory what cannot be inlined."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from jax_mpk.compiler.ir.dtypes import DType, compute_type, is_integer
from jax_mpk.compiler.ir.editor import levels_of
from jax_mpk.compiler.ir.expr import TRUE, Expr, load, round_to
from jax_mpk.compiler.ir.graph import Map, Node, Reduce, axes, body_at
from jax_mpk.compiler.ir.index import Index, Var, indices_of, sizes_of, variables
from jax_mpk.compiler.ir.keyed import keyed
from jax_mpk.compiler.ir.relabel import merge
from jax_mpk.compiler.ir.rewrite import (
    Bindings,
    LoadRule,
    Rewriter,
    Transform,
    distinct,
    loads,
    substitute,
    walk,
)
from jax_mpk.compiler.ir.tasks import Buffer, Call, Local, Mailbox, Phase, Stage
from jax_mpk.compiler.ir.traversal import Memo
from jax_mpk.compiler.ops.base import Anchor, Tiling
from jax_mpk.compiler.passes.materialise.accesses import (
    gathers_each_term,
    polls_beside_strided_loads,
)
from jax_mpk.compiler.passes.materialise.blocks import blockwise
from jax_mpk.compiler.passes.materialise.homes import Homes
from jax_mpk.compiler.passes.materialise.keyed import Pass, one_pass, parts_of
from jax_mpk.compiler.passes.materialise.prologue import MAX_UNSHARED_OPS, DoesNotFit, Prologue, Table
from jax_mpk.compiler.passes.materialise.repeats import Repeats
from jax_mpk.compiler.passes.materialise.spreading import Spreading, along_rows, by_memory
from jax_mpk.compiler.target import Target

_MAX_INLINED = 600  # loads opened for one stage; this bounds its code
_MAX_LOADER_OPS = 32
_MIN_SHARING_ROWS = 8


class TaskBuilder(Prologue):
    """`number` counts the stage's tasks, and `own` is the node that the stage is there to compute."""

    def __init__(
        self, homes: Homes, target: Target, number: Var, level: int, source: str, own: Node | None = None
    ) -> None:
        super().__init__(homes, target, number, level, source, own)
        self._inlined = Memo(self._recompute, lambda access: levels_of(access.attr.body))
        self._reductions: dict[Expr, Expr] = {}  # a load of each one's local, over its table's variables
        self._repeats, self._loaded = Repeats(target, homes.cell_bytes), set[Expr]()
        self._epilogue: list[Phase] = []

    def finish(self, kind: str, workers: int, call: Call | None = None) -> Stage:
        if repeated := self._repeats.costliest(self.number.size, workers, self._own):
            raise DoesNotFit(repeated)
        phases = tuple(self._prologue), call, tuple(self._epilogue)
        return Stage(kind, self._source, self._level, self.number, workers, tuple(self._steps), *phases)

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

    def own_mailbox(self) -> Mailbox:
        """For an operation whose primitive stores its elements itself."""
        mailbox = self._own and self._homes.buffer(self._own)
        assert isinstance(mailbox, Mailbox)
        return mailbox

    def assign_last(self, vars: Sequence[Var], buffer: Buffer, indices: Sequence[Index], value: Expr) -> None:
        """Adds a phase to the end of the epilogue, where it delays no hand-off."""
        self._epilogue.append(Phase(tuple(vars), buffer, tuple(indices), value, self._source))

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
            table = Table(whole, load(node, indices_of(whole)), access.indices)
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

    def _reduce_rows(self, node: Reduce, table: Table, over: Var, parts: Bindings, is_repeated: bool) -> Expr:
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

    def _reduce_by_keys(self, node: Reduce, table: Table, own: Pass, is_repeated: bool) -> Expr:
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
            is_costly = len(walk(part)) > MAX_UNSHARED_OPS
            if part.vars.isdisjoint(rows):
                return (is_costly and self.tabulate(part)) or part
            shared = blockwise(part, rows[-1]) if is_costly else None
            table = shared and self.tabulate(shared.value)
            return substitute(table, {shared.block: shared.block_of_row}) if shared and table else None

        return Transform(rule)(body)

    def _numbered(self, name: str) -> str:
        return f"{name}{sum(local.name.startswith(name) for local in self._steps)}"


@runtime_checkable
class Buildable(Protocol):
    """What every `Operation` provides to this pass."""

    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        """Gives the task its locals, its prologue and its epilogue."""
