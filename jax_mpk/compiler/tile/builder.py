"""Builds one task's phases: inlines light work, and tabulates in shared memory what cannot be inlined."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_mpk.compiler.fuse.flow import Flow
from jax_mpk.compiler.fuse.heavy import CHUNK_BYTES
from jax_mpk.compiler.ir.dtypes import DType, compute_type
from jax_mpk.compiler.ir.expr import TRUE, Expr, load, round_to
from jax_mpk.compiler.ir.graph import Input, Node, Reduce, axes
from jax_mpk.compiler.ir.index import Clamp, Index, Var, indices_of, sizes_of, variables
from jax_mpk.compiler.ir.relabel import digits, merge
from jax_mpk.compiler.ir.rewrite import Rewriter, Transform, atoms, loads, replace, substitute, walk
from jax_mpk.compiler.machine import WARP, Machine, ceil_div, round_up
from jax_mpk.compiler.tile.stage import Buffer, Local, Phase, Stage

_MAX_INLINED = 600  # loads opened for one stage; this bounds its code
_MAX_LOCALS = 64
_MAX_LOADER_OPS = 32
_MAX_REPEATED_WORK = 1 << 16  # terms that one task may reduce though others do too, or stand idle
_MAX_STAGED_BYTES = 16 << 10
_MIN_SHARING_ROWS = 8
_MAX_UNSHARED_OPS = 4


class Spill(Exception):
    """The stage cannot recompute `node`: it must get a stage of its own."""

    def __init__(self, node: Node, is_address: bool = False) -> None:
        self.node, self.is_address = node, is_address


class _Table(NamedTuple):
    """An expression in canonical variables, and where the original finds its value among them."""

    vars: tuple[Var, ...]
    expr: Expr
    indices: tuple[Index, ...]

    @property
    def size(self) -> int:
        return math.prod(sizes_of(self.vars))


def team_size(rows: int, length: int, threads: int) -> int:
    """How many threads share one row of a reduction: a power of two, with four terms or more for each."""
    steps = ceil_div(length, 4)
    return max(1, min(1 << (steps - 1).bit_length(), threads >> (rows - 1).bit_length()))


class Builder:
    def __init__(self, flow: Flow, machine: Machine, stage: Stage, in_memory: Callable[[Node], bool]) -> None:
        self._flow, self._machine, self._stage, self._in_memory = flow, machine, stage, in_memory
        self._inlined: dict[Expr, Expr] = {}
        self._open: list[Node] = []
        self._tables: dict[Expr, Local] = {}
        self._reductions: dict[Local, Node] = {}
        self._staged_bytes = 0
        self.own: Node | None = None  # the node that the stage is there to compute
        self.unstaged: frozenset[Var] = frozenset()  # variables too long to tabulate over

    def local(self, name: str, shape: Sequence[int], dtype: DType, parts: int = 1, op: str = "add") -> Local:
        local = Local(name, tuple(shape), dtype, parts=parts, op=op, offset=self._stage.local_bytes)
        self._stage.locals.append(local)
        self._stage.local_bytes += round_up(local.nbytes, CHUNK_BYTES)
        too_much = self._stage.local_bytes > self._machine.local_bytes or len(self._reductions) > _MAX_LOCALS
        spillable = [other for other, node in self._reductions.items() if node is not self.own]
        if too_much and spillable:
            raise Spill(self._reductions[max(reversed(spillable), key=lambda other: other.nbytes)])
        return local

    def inline(self, expr: Expr) -> Expr:
        """`expr`, loading only from memory and from locals."""
        return Rewriter({}, self._on_load)(expr)

    def for_loaders(self, expr: Expr) -> Expr:
        """`expr`, loading only from memory: the loaders run before the task's locals exist."""

        def on_load(access: Expr) -> Expr:
            inlined = self._on_load(access)
            needs_locals = any(isinstance(inner.attr, Local) for inner in loads(inlined))
            if (needs_locals or len(walk(inlined)) > _MAX_LOADER_OPS) and not self._in_memory(access.attr):
                raise Spill(access.attr, is_address=True)
            return inlined

        return Rewriter({}, on_load)(expr)

    def assign(
        self,
        vars: Sequence[Var],
        array: Local | Buffer,
        indices: Sequence[Index],
        value: Expr,
        guard: Expr = TRUE,
    ) -> None:
        """Adds a phase to the prologue. Its expressions are inlined already."""
        value = self._stage_choices(value)
        phase = Phase(tuple(vars), array, tuple(indices), value, 0, guard)
        level = _level_after(*phase.exprs)
        if level:
            value = self.stage(value)
        if isinstance(array, Local):
            array.level = level
        self._stage.prologue.append(Phase(tuple(vars), array, tuple(indices), value, level, guard))

    def _stage_choices(self, expr: Expr) -> Expr:
        """Receives first the indices that choose among computed rows, which are then polled together."""
        choices = {
            atom.value: None
            for access in loads(expr)
            if _is_computed(access) and not access.vars <= {self._stage.task}
            for index in access.indices
            for atom in atoms(index)
            if isinstance(atom, Clamp)
            and atom.vars <= {self._stage.task}
            and any(map(_is_computed, loads(atom.value)))
        }
        if len(choices) < 2:
            return expr
        return replace(expr, {choice: self.tabulate(choice) or choice for choice in choices})

    def stage(self, expr: Expr) -> Expr:
        """Moves the loads from memory to the task's start, where they all wait at the same time."""

        def rule(part: Expr) -> Expr | None:
            if not part.reads:
                return part
            inner = walk(part)
            if any(isinstance(e.attr, Local) or e.op == "symbol" for e in inner):
                return None
            return self.tabulate(part) if self.unstaged.isdisjoint(part.vars) else None

        return Transform(rule)(expr)

    def tabulate(self, expr: Expr) -> Expr | None:
        """A load of a local that holds every value of `expr` in this task, if there is room for one."""
        table = self._table(expr)
        if table.expr not in self._tables:
            exact = expr.attr.dtype if expr.op == "load" else expr.attr if expr.op == "round" else expr.dtype
            nbytes = round_up(table.size * exact.itemsize, CHUNK_BYTES)
            room = min(_MAX_STAGED_BYTES, self._machine.local_bytes - self._stage.local_bytes)
            if nbytes > room or self._staged_bytes + nbytes > 2 * _MAX_STAGED_BYTES:
                return None
            self._staged_bytes += nbytes
            local = self.local(f"table{len(self._tables)}", sizes_of(table.vars), exact)
            self._tables[table.expr] = local
            self.assign(table.vars, local, indices_of(table.vars), table.expr)
        return load(self._tables[table.expr], table.indices)

    def _table(self, expr: Expr) -> _Table:
        indices = [index for part in walk(expr) for index in part.indices]
        # Ordering by stride makes neighbouring threads read neighbouring elements.
        order = dict.fromkeys(
            var
            for index in indices
            for atom, _ in index.terms
            for var in sorted(atom.vars, key=lambda v: v.name)
        )
        cut = digits(indices, [var for var in order if var is not self._stage.task and var in expr.vars])
        expr = substitute(expr, cut.join)
        used = [var for var in cut.vars if var in expr.vars]
        canonical = variables("j", sizes_of(used))
        expr = substitute(expr, dict(zip(used, indices_of(canonical), strict=True)))
        return _Table(canonical, expr, tuple(cut.part[var] for var in used))

    def _on_load(self, access: Expr) -> Expr:
        node = access.attr
        if not isinstance(node, Node) or (node is not self.own and self._in_memory(node)):
            return access
        if access not in self._inlined:
            self._open.append(node)
            spillable = [other for other in self._open if other is not self.own]
            if len(self._inlined) + len(self._open) > _MAX_INLINED and spillable:
                raise Spill(spillable[len(spillable) // 2])
            value = self._flow.open(access, self._on_load) or self._reduce(access)
            self._inlined[access] = round_to(value, node.dtype) if node in self._flow.rounded else value
            self._open.pop()
        return self._inlined[access]

    def _reduce(self, access: Expr) -> Expr:
        node = access.attr
        assert isinstance(node, Reduce)
        table = self._table(access)
        if table.size > node.size or not self.unstaged.isdisjoint(access.vars):
            whole = variables("j", node.shape)
            table = _Table(whole, load(node, indices_of(whole)), access.indices)
        if table.expr not in self._tables:
            over, parts = merge(node.over, "r")
            tasks, dtype = self._stage.tasks, compute_type(node.dtype)
            wasteful = tasks * table.size > 2 * node.size or (
                2 * tasks < self._machine.workers and table.size > 1
            )
            too_big = table.size * dtype.itemsize > self._machine.local_bytes // 4
            if node is not self.own and (
                too_big or (wasteful and table.size * over.size > _MAX_REPEATED_WORK)
            ):
                raise Spill(node)
            bindings = dict(zip(axes(node.shape), table.expr.indices, strict=True)) | parts
            body = Rewriter(bindings, self._on_load)(node.body)
            if table.size >= _MIN_SHARING_ROWS:
                body = self._share_among_rows(body, table.vars, over)
            level = _level_after(body)
            warps = max(1, team_size(table.size, over.size, self._machine.threads) // WARP)
            local = self.local(f"{node.op}{len(self._tables)}", sizes_of(table.vars), dtype, warps, node.op)
            local.level, self._tables[table.expr], self._reductions[local] = level, local, node
            body = self.stage(body) if level else body
            self._stage.prologue.append(
                Phase(table.vars, local, indices_of(table.vars), body, level, over=over)
            )
        return load(self._tables[table.expr], table.indices)

    def _share_among_rows(self, body: Expr, rows: Sequence[Var], over: Var) -> Expr:
        """Computes once the work that is the same for every row of a reduction, as for a histogram's bins."""

        def rule(part: Expr) -> Expr | None:
            if over not in part.vars or not part.reads:
                return part
            if part.vars.isdisjoint(rows):
                return (len(walk(part)) > _MAX_UNSHARED_OPS and self.tabulate(part)) or part
            return None

        return Transform(rule)(body)


def _is_computed(access: Expr) -> bool:
    return isinstance(access.attr, Node) and not isinstance(access.attr, Input)


def _level_after(*exprs: Expr) -> int:
    return max(
        (access.attr.level + 1 for access in loads(*exprs) if isinstance(access.attr, Local)), default=0
    )
