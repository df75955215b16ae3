"""Runs only the experts whose results are picked, where a step runs them all.

    sum over e of one_hot[t, e] * (sum over k of x[t, k] * w[e, k, n])
        = sum over j of one_hot[t, key[t, j]] * (sum over k of x[t, k] * w[key[t, j], k, n])

A gather from the results picks too. The key moves back through all that keeps the axis e, to the weights.
The one-hot is still evaluated, at each distinct key, so keys that repeat or are out of range need no care.

Conditions: nothing else reads those results, and the picked matrices take less time than all of them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from jax_mpk.compiler.algebra.contraction import declared_type, multiplier_dtype
from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.algebra.sparsity import Sparse, Sparsity
from jax_mpk.compiler.ir.dtypes import BOOL, F32, I32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, clamp, const, from_index, load, select, within
from jax_mpk.compiler.ir.graph import Input, Node, Reduce, axes
from jax_mpk.compiler.ir.index import Clamp, Index, Var, linear, sizes_of, variables
from jax_mpk.compiler.ir.relabel import digits
from jax_mpk.compiler.ir.rewrite import Rewriter, atoms, loads, replace, substitute
from jax_mpk.compiler.ir.traversal import post_order

_MAX_USES = 96  # the nodes between a pick and the weights
_LEAST_RUN = 64  # bytes of one matrix that lie together


class Stack(NamedTuple):
    """Matrices that one sum reads, and what picking among them would leave of it."""

    node: Node
    weights: Input
    matrices: int
    elements: int  # of each
    nbytes: int  # of each
    rows: int  # that meet each, as it is spelled
    picks: int
    rows_of_pick: int
    uses_mma: bool


class _Use(NamedTuple):
    """A node, as a pick reads it. An axis that depends on neither the expert nor its row is None."""

    node: Node
    indices: tuple[Index | None, ...]


@dataclass(eq=False)
class _Pick:
    """`node`, over its own `outer` variables, is the sum of `body` over `over`, with `expert` at `key`."""

    node: Node
    outer: Sequence[Var]
    over: Sequence[Var]  # the first counts through the keys
    body: Expr
    expert: Var
    key: Index
    weight: Expr | None = None  # the factor of `body` that is zero for other experts, unless it is a gather
    inside: Sequence[Node] = ()  # maps that `body` has opened
    bodies: dict[_Use, Expr] = field(default_factory=dict)  # each after those that it reads

    @cached_property
    def rows(self) -> list[Var]:
        return [var for var in (*self.outer, *self.over) if var in self.key.vars]

    def use_of(self, access: Expr) -> tuple[_Use, dict[Var, Index]] | None:
        """Also gives the use's own variables, from those of the load."""
        if not any(self.expert in atoms(index) for index in access.indices):
            return None
        fixed = {self.expert, *self.rows}
        tied = [None if fixed.isdisjoint(index.vars) else index for index in access.indices]
        loose = _in_order({var for index in tied if index for var in index.vars} - fixed)
        renamed = dict(zip(loose, variables("t", sizes_of(loose)), strict=True))
        move = Rewriter({old: new.index for old, new in renamed.items()})
        own = {new: old.index for old, new in renamed.items()}
        whole = zip(axes(access.attr.shape), access.indices, tied, strict=True)
        own |= {var: index for var, index, taken in whole if not taken}
        return _Use(access.attr, tuple(index and move.index(index) for index in tied)), own

    def uses_in(self, body: Expr) -> list[_Use]:
        return [found[0] for access in loads(body) if (found := self.use_of(access))]


def pick_experts(matching: Matching, pays: Callable[[Sequence[Stack]], bool]) -> None:
    editor, order = matching.editor, matching.nodes()
    summed = set[Node]()  # whatever comes from a sum
    for node in order:
        if isinstance(node, Reduce) or (editor.body(node) and not summed.isdisjoint(editor.operands(node))):
            summed.add(node)
    sparsity, picks = Sparsity(editor, order), []
    for node in order:
        for pick in (*_weighted_sums(matching, sparsity, node), *_gathers(editor, node, summed)):
            if _explore(editor, pick, summed) and any(_stacks(matching, pick, pick.bodies)):
                picks.append(pick)
                break
    if not picks:
        return
    private = _read_only_by(matching, picks, order)
    uses = {pick: _needed(pick, private) for pick in picks}
    stacks = {pick: list(_stacks(matching, pick, uses[pick])) for pick in picks}
    for group in _groups(stacks):
        is_quicker = pays([stack for pick in group for stack in stacks[pick]])
        for pick in group:
            if is_quicker:
                _rewrite(editor, pick, uses[pick])
                continue
            matching.declined |= {stack.weights: "picking would be no quicker" for stack in stacks[pick]}
            # Every expert runs, but a sum of their results need only load those that are picked.
            if pick.weight and all(stack.node is not pick.node for stack in stacks[pick]):
                _rewrite(editor, pick, ())
    matching.refresh()


def _weighted_sums(matching: Matching, sparsity: Sparsity, node: Node) -> Iterator[_Pick]:
    editor, consumers = matching.editor, matching.factorizer.precision.consumers
    if not isinstance(node, Reduce) or node.op != "add" or editor.body(node):
        return
    body, inside = node.body, []
    while body.op == "load" and len(consumers[body.attr]) == 1 and (opened := editor.open(body)):
        inside.append(body.attr)
        body = opened
    if sparsity.candidates.isdisjoint([node, *inside]):
        return
    cut = digits([index for access in loads(body) for index in access.indices], node.over)
    body, outer = substitute(body, cut.join), axes(node.shape)
    for axis in cut.vars:
        found = sparsity.along(body, axis)
        if not found or found.rest.value != 0 or not 0 < found.places < axis.size:
            continue
        choice, over = Var("choice", found.places), [var for var in cut.vars if var is not axis]
        key = _key(editor, found, choice, [*outer, *over], axis, node.source)
        factors = body.args if body.op == "mul" else (body,)
        weight = next((f for f in factors if (own := sparsity.along(f, axis)) and not own.rest.value), body)
        yield _renamed(_Pick(node, outer, [choice, *over], body, axis, key, weight, inside))


def _key(editor: Editor, found: Sparse, choice: Var, vars: Sequence[Var], axis: Var, source: str) -> Index:
    """All the keys, one after another along `choice`."""
    if len(found.keys) == 1:
        return Rewriter({found.keys[0].counter: choice.index}).index(found.keys[0].place)
    value, start = const(0, I32), 0
    for place, counter in found.keys:
        own = substitute(from_index(place), {counter: (choice.index - start) % counter.size})
        value = select(within(choice.index - start, counter.size), own, value) if start else own
        start += counter.size
    return clamp(editor.node([*vars, choice], value, I32, source), 0, axis.hi)


def _gathers(editor: Editor, node: Node, summed: set[Node]) -> Iterator[_Pick]:
    body = editor.body(node)
    for access in loads(body) if body and node in summed else ():
        for axis, index in enumerate(access.indices if access.attr in summed else ()):
            for atom, scale in index.terms:
                if isinstance(atom, Clamp) and atom.reads and atom.lo == 0 and body:
                    expert, key = Var("axis", atom.hi + 1), linear([(atom, 1)])
                    at = index + (expert.index - key) * scale
                    freed = load(access.attr, (*access.indices[:axis], at, *access.indices[axis + 1 :]))
                    yield _renamed(
                        _Pick(node, axes(node.shape), (), replace(body, {access: freed}), expert, key)
                    )


def _renamed(pick: _Pick) -> _Pick:
    """Gives the expert and its rows variables that no node has."""
    new = dict(zip(pick.rows, variables("row", sizes_of(pick.rows)), strict=True))
    expert = new[pick.expert] = Var("expert", pick.expert.size)
    move = Rewriter({old: var.index for old, var in new.items()})
    outer, over = ([new.get(var, var) for var in vars] for vars in (pick.outer, pick.over))
    weight = pick.weight and move(pick.weight)
    return _Pick(pick.node, outer, over, move(pick.body), expert, move.index(pick.key), weight, pick.inside)


def _explore(editor: Editor, pick: _Pick, summed: set[Node]) -> bool:
    """Finds all that keeps the expert's axis. Says whether that ends soon enough."""
    found: dict[_Use, Expr] = {}

    def below(body: Expr) -> list[_Use]:
        return [use for use in pick.uses_in(body) if use.node in summed]

    def opened(use: _Use) -> list[_Use]:
        at = {var: index for var, index in zip(axes(use.node.shape), use.indices, strict=True) if index}
        found[use] = substitute(editor.body(use.node) or use.node.bodies[0], at)
        return below(found[use]) if len(found) <= _MAX_USES else []

    pick.bodies = {use: found[use] for use in post_order(below(pick.body), opened)}
    return len(found) <= _MAX_USES


def _read_only_by(matching: Matching, picks: Sequence[_Pick], order: Sequence[Node]) -> set[Node]:
    """The nodes that no result needs but at the picked places."""
    precision = matching.factorizer.precision
    # For each reader, the operands that it loads at those places alone.
    direct, onward = defaultdict[Node, set[Node]](set), defaultdict[Node, set[Node]](set)

    def picked(pick: _Pick, body: Expr) -> set[Node]:
        whole = {access.attr for access in loads(body) if not pick.use_of(access)}
        return {use.node for use in pick.uses_in(body)} - whole

    for pick in picks:
        direct |= dict.fromkeys((pick.node, *pick.inside), picked(pick, pick.body))
        for use, body in pick.bodies.items():
            onward[use.node] |= picked(pick, body)
    found = set[Node]()
    for node in reversed(order):
        readers = precision.consumers[node]
        if node not in precision.roots and all(
            node in direct.get(reader, ()) or (reader in found and node in onward.get(reader, ()))
            for reader in readers
        ):
            found.add(node)
    return found


def _needed(pick: _Pick, private: set[Node]) -> list[_Use]:
    """What it would compute anew, each after those that it reads."""

    def below(body: Expr) -> list[_Use]:
        return [use for use in pick.uses_in(body) if use.node in private and use in pick.bodies]

    return post_order(below(pick.body), lambda use: below(pick.bodies[use]))


def _groups(stacks: dict[_Pick, list[Stack]]) -> list[list[_Pick]]:
    """Picks among the same results. Either all of them move, or none does."""
    groups: dict[Node, dict[_Pick, None]] = {}
    for pick, own in stacks.items():
        group = {other: None for stack in own for other in groups.get(stack.node, ())} | {pick: None}
        groups |= {stack.node: group for member in group for stack in stacks[member]}
    return list({id(group): list(group) for group in groups.values()}.values())


def _stacks(matching: Matching, pick: _Pick, uses: Iterable[_Use]) -> Iterator[Stack]:
    for node, body in (*((use.node, pick.bodies[use]) for use in uses), (pick.node, pick.body)):
        if not isinstance(node, Reduce) or node.op != "add" or matching.editor.body(node):
            continue
        over = (*pick.over, pick.expert) if node is pick.node else node.over
        found = matching.factorizer.factor(body, over, with_zero=True)
        if found is None or pick.expert not in (stream := found.stream).raw.vars:
            continue
        weights, large = stream.raw.attr, stream.raw.vars | stream.decode.vars & body.vars
        small = body.vars - large - set(over)
        stored = min(_points(stream.raw.vars - {pick.expert}), weights.size // pick.expert.size)
        nbytes, elements = stored * weights.dtype.itemsize, _points(large - {pick.expert})
        is_strided = 0 < abs(stream.address.scale_of(pick.expert)) * weights.dtype.itemsize < _LEAST_RUN
        together = pick.expert.size if is_strided else 1
        yield Stack(
            node,
            weights,
            pick.expert.size // together,
            elements * together,
            nbytes * together,
            rows=max(node.size * node.length // (elements * pick.expert.size), 1),
            picks=_points(pick.rows),
            rows_of_pick=_points(small - set(pick.rows)),
            uses_mma=multiplier_dtype(stream, found.others) != F32,
        )


def _rewrite(editor: Editor, pick: _Pick, uses: Iterable[_Use]) -> None:
    made: dict[_Use, Expr] = {}

    def moved(access: Expr) -> Expr:
        found = pick.use_of(access)
        return substitute(made[found[0]], found[1]) if found and found[0] in made else access

    def at_key(body: Expr) -> Expr:
        return substitute(Rewriter({}, moved)(body), {pick.expert: pick.key})

    for use in uses:
        node, body = use.node, at_key(pick.bodies[use])
        loose = _in_order(var for var in body.vars if var.name.startswith("t"))
        vars = [*pick.rows, *loose, *axes(node.shape)]
        if isinstance(node, Reduce) and editor.body(node) is None:
            made[use] = editor.reduce(node.op, vars, node.over, body, node.dtype, node.source)
        else:
            made[use] = editor.node(vars, body, node.dtype, node.source)
    node, total = pick.node, at_key(pick.body)
    if pick.weight and pick.over[0].size > 1:
        weight = at_key(pick.weight)
        total = replace(total, {weight: _counted_once(editor, pick, weight)})
    if any(var.size > 1 for var in pick.over):
        total = editor.reduce("add", pick.outer, pick.over, total, node.dtype, node.source)
    own = zip(pick.outer, axes(node.shape), strict=True)
    editor.redefine(node, substitute(total, {var: axis.index for var, axis in own}))


def _counted_once(editor: Editor, pick: _Pick, weight: Expr) -> Expr:
    """Zero where an earlier choice has the same key."""
    choice, key, source = pick.over[0], from_index(pick.key), pick.node.source
    other = Var("other", choice.size)
    is_alike = apply("eq", substitute(key, {choice: other.index}), key)
    is_repeat = apply("and", within(choice.index - 1 - other.index, choice.size), is_alike)
    repeats = editor.reduce("or", pick.rows, [other], is_repeat, BOOL, source)
    dtype = declared_type(weight) if weight.dtype == F32 else weight.dtype
    return editor.map([*pick.outer, *pick.over], select(repeats, const(0, dtype), weight), dtype, source)


def _in_order(vars: Iterable[Var]) -> list[Var]:
    return sorted(vars, key=lambda var: var.name)


def _points(vars: Iterable[Var]) -> int:
    return math.prod(sizes_of(vars))
