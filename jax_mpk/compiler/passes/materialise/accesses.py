"""Recognises the loads of an inlined expression that would wait for memory one after another."""

from collections.abc import Iterable, Iterator

from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.index import Clamp, Var, flatten
from jax_mpk.compiler.ir.rewrite import atoms, loads
from jax_mpk.compiler.ir.tasks import Local, Mailbox


def polled_choices(expr: Expr, task: Var) -> list[Expr]:
    """The indices, each one number for a whole task, that are polled and then choose rows of a mailbox."""
    rows = (a for a in loads(expr) if isinstance(a.attr, Mailbox) and not a.vars <= {task})
    choices = dict.fromkeys(atom.value for atom in _clamps(rows) if atom.vars <= {task})
    return [choice for choice in choices if _polls(choice)]


def polls_beside_strided_loads(term: Expr, over: Var) -> bool:
    """A reduction fetches only vectors early. It would start such loads, as of a filter's taps, too late."""
    inputs = (access for access in loads(term) if isinstance(access.attr, Input))
    return _polls(term) and any(flatten(a.indices, a.attr.shape).scale_of(over) > 1 for a in inputs)


def gathers_each_term(term: Expr, over: Var) -> bool:
    """From memory, so that each takes two trips there."""
    in_memory = (access for access in loads(term) if not isinstance(access.attr, Local))
    return any(atom.reads and over in atom.vars for atom in _clamps(in_memory))


def _polls(expr: Expr) -> bool:
    return any(isinstance(access.attr, Mailbox) for access in loads(expr))


def _clamps(accesses: Iterable[Expr]) -> Iterator[Clamp]:
    indices = (index for access in accesses for index in access.indices)
    return (atom for index in indices for atom in atoms(index) if isinstance(atom, Clamp))
