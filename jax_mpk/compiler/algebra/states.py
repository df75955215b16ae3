"""Finds the results that look like the next value of an argument, and so are worth its memory.

Nothing says what the caller donates. A wrong guess costs XLA one copy, and changes no value.
"""

from collections.abc import Callable
from enum import Enum, auto

from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Input, Node, Reduce, Result
from jax_mpk.compiler.ir.traversal import Memo

MIN_ALIASED_ELEMENTS = 1024  # smaller state is simply written anew
_POINTWISE_LENGTH = 4  # of a sum that is as good as spelled out
_MAX_SOURCES = 8


class Course(Enum):
    """What has been done to an argument's elements on their way to a value."""

    MOVED = auto()
    SCALED = auto()
    DECAYED = auto()  # scaled, and then added to once
    SUMMED = auto()  # added to in any other way, as a residual stream is


def is_pointwise(editor: Editor, node: Node) -> bool:
    is_short_sum = isinstance(node, Reduce) and node.op == "add" and node.length <= _POINTWISE_LENGTH
    return is_short_sum or editor.body(node) is not None


def moved_arguments(editor: Editor) -> Callable[[Expr], tuple[Input, ...]]:
    """For a value, the large arguments whose elements may reach it unchanged."""

    def find(expr: Expr) -> tuple[Input, ...]:
        if expr.op in ("select", "round"):
            branches = expr.args[:0:-1] if expr.op == "select" else expr.args
            return tuple(dict.fromkeys(base for branch in branches for base in found(branch)))
        if expr.op != "load":
            return ()
        if body := editor.body(node := expr.attr):
            return found(body)
        is_large_argument = isinstance(node, Input) and node.is_argument and node.size >= MIN_ALIASED_ELEMENTS
        return (node,) if is_large_argument else ()

    found = Memo(find)
    return found


class States:
    def __init__(self, editor: Editor, may_alias: Callable[[Input, Result], bool]) -> None:
        self._editor, self.may_alias = editor, may_alias
        self._sources = Memo[tuple[Expr, tuple[int, ...]], dict[Input, Course]](lambda key: self._find(*key))

    def replaced_by(self, result: Result) -> dict[Input, Course]:
        found = self._sources((result.value, result.shape))
        return {base: course for base, course in found.items() if self.may_alias(base, result)}

    def _find(self, expr: Expr, shape: tuple[int, ...]) -> dict[Input, Course]:
        if expr.op == "load":
            node = expr.attr
            if isinstance(node, Input):
                fits = node.is_argument and node.shape == shape and node.size >= MIN_ALIASED_ELEMENTS
                return {node: Course.MOVED} if fits else {}
            if body := self._editor.body(node):
                return self._sources((body, shape))
            terms = self._sources((node.body, shape)) if is_pointwise(self._editor, node) else {}
            return {base: _after("add", course) for base, course in terms.items()}
        through = {"select": expr.args[1:], "div": expr.args[:1]}.get(expr.op, expr.args)
        found: dict[Input, Course] = {}
        if expr.op in ("select", "round", "cast", "mul", "div", "add", "sub"):
            op = expr.op if all(arg.reads for arg in expr.args) or expr.op not in ("add", "sub") else "move"
            for arg in (arg for arg in through if arg.reads):
                for base, course in self._sources((arg, shape)).items():
                    found[base] = max(_after(op, course), found.get(base, course), key=lambda c: c.value)
        return dict(list(found.items())[-_MAX_SOURCES:])


def _after(op: str, course: Course) -> Course:
    if op in ("add", "sub"):
        return Course.DECAYED if course is Course.SCALED else Course.SUMMED
    return Course.SCALED if op in ("mul", "div") and course is Course.MOVED else course
