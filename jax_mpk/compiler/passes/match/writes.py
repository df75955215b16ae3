"""Turns the step's results into writes, in place where a result is an argument with parts replaced."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.algebra.parts import Part, parts_of
from jax_mpk.compiler.algebra.states import Course, moved_arguments
from jax_mpk.compiler.ir.bits import is_stored_bits, moved_bits
from jax_mpk.compiler.ir.dataflow import ResultBuffer, Write, is_heavy
from jax_mpk.compiler.ir.dtypes import BOOL, is_integer
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import FALSE, TRUE, Expr, all_of, apply, clamp
from jax_mpk.compiler.ir.graph import Input, Node, Pin, Reduce, Result, axes
from jax_mpk.compiler.ir.index import Index, Var, flatten, indices_of
from jax_mpk.compiler.ir.keyed import window_of
from jax_mpk.compiler.ir.rewrite import Rewriter, Transform, chain, loads
from jax_mpk.compiler.ir.traversal import Memo
from jax_mpk.compiler.ir.updates import Box, are_apart, box_of
from jax_mpk.compiler.passes.match.scatters import by_rows

_NOTED_COPY_BYTES = 1 << 20  # a smaller state may pass through the arena whole, to spare XLA's loop a copy
_MAX_BRANCHES = 4096
_SMALL_SHARE = 16
_MAX_PERMUTED = 256  # places, which one task must hold at once
_MIN_CUT_ELEMENTS, _MIN_CUT_CHOICES = 1 << 15, 1 << 19
_MAX_UNDIVIDED, _MAX_FACTOR = 1 << 16, 256
_MAX_OVERLAPPING_UPDATES = 64  # each write tests all the later ones that may cover it


class _Update(NamedTuple):
    """Where a later update replaces an element, so that an earlier one must not write it."""

    condition: Expr
    box: Box


class _Rereading(NamedTuple):
    along: tuple[int, ...]  # the axes along which elements change places, as beams do
    earlier: list[Node]  # sums of old values and other small work on them, which other stages must do


class WritePlanner:
    def __init__(self, matching: Matching) -> None:
        self._matching, self._editor, self._states = matching, matching.editor, matching.states
        self._bases_of = moved_arguments(self._editor)
        self._inputs_under = Memo(self._find_inputs)
        self._candidates: set[Input] = set()  # for being updated in place

    def plan(self) -> tuple[list[ResultBuffer], list[Write]]:
        results, outputs = self._matching.results, dict(self._matching.updated)
        aliased = {output.alias for output in outputs.values() if output.alias}
        bases = {
            at: self._bases(result, len(results)) for at, result in enumerate(results) if at not in outputs
        }
        self._candidates = aliased.union(*bases.values())
        writes = [
            write
            for at, parts in self._matching.remainders.items()
            for write in self._changed_parts(outputs[at], parts, results[at].source)
        ]
        for position, own in bases.items():
            output = ResultBuffer(position, results[position].shape, results[position].dtype, None)
            free = [base for base in own if base not in aliased]
            outputs[position], pieces = self._writes(output, results[position], free)
            aliased.update(filter(None, [outputs[position].alias]))
            writes += pieces
        writes = list(map(self._bit_for_bit, writes))
        writes = [self._detached(write, aliased) if write.result.alias else write for write in writes]
        return [outputs[position] for position in range(len(results))], writes

    def _writes(
        self, output: ResultBuffer, result: Result, bases: Sequence[Input]
    ) -> tuple[ResultBuffer, list[Write]]:
        vars = axes(result.shape)
        whole = Write(output, vars, indices_of(vars), result.value, TRUE, result.source)
        parts = cache(partial(parts_of, self._editor, result))
        for base in bases:
            shared = replace(output, alias=base)
            if (changes := self._changes(replace(whole, result=shared), base)) is not None:
                return shared, changes
            if not _is_small(base):
                changes = self._changed_parts(shared, parts(), result.source)
                rereads = (w for w in changes if base in self._inputs_of(*w.exprs))
                if 2 * sum(w.size for w in rereads if not self._rereading(w, {base})) <= base.size:
                    return shared, changes
                if base in self._bases_of(result.value):
                    self._editor.note(result.source, f"an update of {base.source} copies all of it")
        # Whole, each element would be computed from every part, and then chosen.
        if whole.size >= _MIN_CUT_ELEMENTS and whole.size * (len(parts()) - 1) >= _MIN_CUT_CHOICES:
            return output, [Write(output, *part[:3], TRUE, result.source) for part in parts()]
        return output, [whole] if whole.size else []

    def _changed_parts(self, output: ResultBuffer, parts: Sequence[Part], source: str) -> list[Write]:
        base, writes = output.alias, list[Write]()
        assert base is not None
        for part in (part for part in parts if not part.is_element_of(base, part.origin)):
            write = Write(output, *part[:3], TRUE, source)
            changes = self._changes(write, base) if base in self._bases_of(part.value) else None
            writes += [write] if changes is None else changes
        return writes

    def _bases(self, result: Result, results: int) -> list[Input]:
        """The arguments whose memory it might take. A step's state is never its only result."""
        moved = [base for base in self._bases_of(result.value) if self._states.may_alias(base, result)]
        courses = self._states.replaced_by(result).items() if results > 1 and not moved else ()
        return moved or [
            base
            for base, course in courses
            if course is Course.DECAYED or (course is Course.SUMMED and not _is_small(base))
        ]

    def _bit_for_bit(self, write: Write) -> Write:
        bits = moved_bits(self._editor, write.value, write.result.dtype)
        return write if bits is None else replace(write, value=bits)

    def _changes(self, whole: Write, base: Input) -> list[Write] | None:
        """The parts of `whole` that differ from `base`; None if writing them in place would not pay."""
        changes: list[Write] = []
        pending: list[tuple[Write, tuple[_Update, ...]]] = [(whole, ())]
        keeps_any = False
        for _ in range(_MAX_BRANCHES):
            if not pending:
                rereads = sum(write.size for write in changes if base in self._inputs_of(*write.exprs))
                if keeps_any and 2 * rereads <= base.size:
                    return changes
                is_state = not keeps_any and any(base not in self._bases_of(write.value) for write in changes)
                return [whole] if is_state and _is_small(base) else None
            write, later = pending.pop()
            value, is_change = write.value, base not in self._bases_of(write.value)
            if write.guard is FALSE or value.op == "undefined" or (later and later[-1].condition is TRUE):
                continue
            if not is_change and value.op == "select":
                condition, yes, no = self._arms(value)
                taken, box, overlapping = _where(self._editor, replace(write, value=yes), condition, later)
                if overlapping > _MAX_OVERLAPPING_UPDATES:
                    return None
                pending += [(replace(write, value=no), (*later, _Update(condition, box))), (taken, ())]
            elif not is_change and value.op == "round" and value.attr == base.dtype:
                pending.append((replace(write, value=value.args[0]), later))
            elif not is_change and (opened := self._editor.open(value)):
                pending.append((replace(write, value=opened), later))
            elif value.attr is base and _is_same_element(value.indices, write.indices, base.shape):
                keeps_any = True
            elif (guard := _unless(write.guard, later)) is not FALSE:
                changes.append(replace(write, guard=guard))
        return None

    def _arms(self, choice: Expr) -> tuple[Expr, Expr, Expr]:
        """A select's condition in the form that can be solved, and its arms to suit."""
        condition, yes, no = choice.args
        condition = self._editor.inline(
            condition, lambda access: bool(access.vars) and (access.dtype == BOOL or is_integer(access.dtype))
        )
        if condition.op == "ne" and not any(isinstance(arg.attr, Reduce) for arg in condition.args):
            return apply("eq", *condition.args), no, yes
        return (condition.args[0], no, yes) if condition.op == "not" else (condition, yes, no)

    def _inputs_of(self, *exprs: Expr) -> frozenset[Node]:
        """The candidates that a task would read to compute these."""
        return frozenset().union(*(self._inputs_under(access.attr) for access in loads(*exprs)))

    def _find_inputs(self, node: Node) -> frozenset[Node]:
        if isinstance(node, Input):
            return frozenset([node] if node in self._candidates else [])
        if is_heavy(node) or self._editor.field(node, "pin"):
            return frozenset()
        return frozenset().union(*map(self._inputs_under, self._editor.operands(node)))

    def _rereading(self, write: Write, aliased: set[Input]) -> _Rereading | None:
        """How it reads old values, if each of its tasks can do with those that the task replaces."""
        base, earlier, along = write.result.alias, list[Node](), set[int]()
        is_a_box = write.guard is TRUE and not any(index.reads for index in write.indices)
        if base is None or _is_small(base) or not is_a_box or not all(map(_divides_well, write.vars)):
            return None

        def is_old(access: Expr) -> bool:
            return not aliased.isdisjoint(self._inputs_under(access.attr))

        def is_small(node: Node) -> bool:
            return not isinstance(node, Input) and _SMALL_SHARE * node.size <= write.size

        opened = self._editor.inline(write.value, lambda access: is_old(access) and not is_small(access.attr))
        for access in filter(is_old, loads(opened)):
            if is_small(node := access.attr) or (isinstance(node, Reduce) and not self._editor.body(node)):
                earlier.append(node)
            elif access.attr is not base:
                return None
            elif not _is_same_element(access.indices, write.indices, base.shape):
                pairs = list(zip(access.indices, write.indices, base.shape, strict=True))
                along.update(at for at, (a, b, size) in enumerate(pairs) if flatten([a], [size]) is not b)
                if not all(own.lo <= index.lo and index.hi <= own.hi for index, own, _ in pairs):
                    return None
        is_short = math.prod(write.vars[axis].size for axis in along) <= _MAX_PERMUTED
        return _Rereading(tuple(sorted(along)), earlier) if is_short else None

    def _detached(self, write: Write, aliased: set[Input]) -> Write:
        """Has an earlier stage read whatever old values the write needs, but for those that it replaces."""
        if not aliased.isdisjoint(self._inputs_of(*write.exprs)) and (own := self._rereading(write, aliased)):
            for node in own.earlier:
                self._editor.pin(node, self._editor.field(node, "pin") or Pin("aside"))
            return replace(write, rereads=own.along)

        def through_the_arena(expr: Expr) -> Expr | None:
            access = expr.args[0] if is_stored_bits(expr) else expr
            if access.op != "load" or aliased.isdisjoint(self._inputs_under(access.attr)):
                return None
            copy = self._editor.node(write.vars, expr, expr.dtype, write.source)
            self._editor.pin(copy.attr, Pin())
            return copy

        return write.rewritten(Transform(through_the_arena))


def _is_small(base: Input) -> bool:
    return base.size * base.dtype.itemsize < _NOTED_COPY_BYTES


def _divides_well(var: Var) -> bool:
    """Tasks that read what they replace cannot overlap."""
    rest = var.size
    while rest > _MAX_UNDIVIDED and (factor := next((n for n in range(2, _MAX_FACTOR) if rest % n == 0), 0)):
        rest //= factor
    return rest <= _MAX_UNDIVIDED


def _is_same_element(a: Sequence[Index], b: Sequence[Index], shape: Sequence[int]) -> bool:
    return flatten(a, shape) is flatten(b, shape)


def _unless(guard: Expr, updates: Iterable[_Update]) -> Expr:
    return all_of([guard, *(apply("not", update.condition) for update in updates)])


def _where(editor: Editor, write: Write, condition: Expr, later: Sequence[_Update]) -> tuple[Write, Box, int]:
    """The part of a write where a condition holds, and no later update; its box; how many come near it."""
    moves, solving, narrowed = [], condition, replace(write, guard=TRUE)
    if rows := by_rows(editor, narrowed, condition):
        narrowed, move = rows
        moves, solving = [move], move(condition)
    while solved := _solve(solving, narrowed.vars):
        var, window, index = solved
        moves.append(move := Rewriter({var: index}))
        vars = tuple(window if old is var else old for old in narrowed.vars)
        narrowed, solving = replace(narrowed.rewritten(move), vars=vars), move(solving)
    box = box_of(narrowed.indices)
    near = [update for update in later if not are_apart(update.box, box)]
    guard = apply("and", _unless(write.guard, near), condition)
    for move in moves:
        guard = move(guard)
    return replace(narrowed, guard=guard), box, len(near)


def _solve(condition: Expr, vars: tuple[Var, ...]) -> tuple[Var, Var, Index] | None:
    """A variable that the condition confines to a window, a variable for the window, and their relation."""
    for term in chain("and", condition):
        for var in vars:
            start, size = window_of(term, var)
            if start is not None and size < var.size:
                window = Var(var.name, size)
                return var, window, clamp(start, 0, var.size - size) + window.index
    return None
