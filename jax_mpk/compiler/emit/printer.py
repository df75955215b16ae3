"""Prints expressions as C++, each in the outermost loop that it can be computed in."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from jax_mpk.compiler.emit.arrays import Arrays, Place
from jax_mpk.compiler.emit.comments import is_comment
from jax_mpk.compiler.ir.bits import is_stored_bits
from jax_mpk.compiler.ir.dtypes import BOOL, C_NAMES, F32, I32, DType, is_float
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.index import Atom, Clamp, Div, Division, Index, Var
from jax_mpk.compiler.ir.layout import stored_type
from jax_mpk.compiler.ir.rewrite import walk
from jax_mpk.compiler.ir.tasks import Local
from jax_mpk.compiler.ir.traversal import SHALLOW, post_order

_FLOAT_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_NOUNS = {"add": "sum", "sub": "difference", "mul": "product", "div": "ratio", "round": "rounded"}
_NOUNS |= {"select": "chosen", "cast": "converted", "within": "is_within", "eq": "is_equal", "ne": "differs"}
_NOUNS |= {"lt": "is_less", "le": "is_at_most", "and": "both", "or": "either", "not": "negated"}
_WORD = re.compile(r"\w+")
_LOADS = re.compile(r"\(w, ")
_MAX_INLINE_CHARACTERS = 60
_INT_LIMIT = 2**31
_DEEP = 4 * SHALLOW


def indent(lines: Iterable[str]) -> list[str]:
    return ["  " + line for line in lines]


@dataclass
class _Scope:
    vars: frozenset[Var]
    lines: list[str] = field(default_factory=list)
    known: dict[Expr, str] = field(default_factory=dict)


class Printer:
    def __init__(self, arrays: Arrays, task: Var) -> None:
        self.arrays = arrays
        self._scopes = [_Scope(frozenset([task]))]
        self._uses: Counter[Expr] = Counter()
        self._floor = 0
        self._names: Counter[str] = Counter()
        self._meanings: dict[str, Sequence[str]] = {}

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    def add(self, *lines: str) -> None:
        self.lines.extend(lines)

    def fresh(self, prefix: str, *meaning: str) -> str:
        """A new name. For people it becomes the words of `meaning`, which may include an array's name."""
        name = f"{prefix}{self._names[prefix]}"
        if meaning:
            self._meanings[name] = *meaning, str(len(self._meanings))
        self._names[prefix] += 1
        return name

    def renamed(self, lines: Iterable[str]) -> list[str]:
        """Lines of this function, with names that say what each value is."""
        roles = self.arrays.roles()
        names = {name: "_".join(roles.get(w, w) for w in words) for name, words in self._meanings.items()}
        names |= roles
        return [
            line if is_comment(line) else _WORD.sub(lambda w: names.get(w[0], w[0]), line) for line in lines
        ]

    def closure(
        self, name: str, parameters: str, vars: Sequence[Var], result: Expr, captures: str = "&"
    ) -> None:
        self.expect(result)
        with self.block(f"const auto {name} = [{captures}]({parameters}) {{", "};", vars):
            self.add(f"return {self.value(result)};")

    @contextmanager
    def block(
        self, opening: str, closing: str = "}", vars: Iterable[Var] = (), sealed: bool = False
    ) -> Iterator[None]:
        """A nested scope that defines `vars`. Nothing is hoisted out of a sealed one."""
        floor = self._floor
        self._scopes.append(_Scope(frozenset(vars)))
        if sealed:
            self._floor = len(self._scopes) - 1
        yield
        self._floor = floor
        inner = self._scopes.pop().lines
        self.add(opening, *indent(inner), closing)

    def expect(self, *roots: Expr) -> None:
        """Announces what will be printed, so that shared parts get names."""
        self._uses = Counter([*roots, *(operand for expr in walk(*roots) for operand in expr.operands)])

    def define(self, expr: Expr, text: str) -> None:
        """Says how to spell `expr` within the current scope."""
        self._scopes[-1].known[expr] = text

    def value(self, expr: Expr) -> str:
        self._name_deep_parts(expr)
        return self._operand(expr, len(self._scopes) - 1)

    def index(self, index: Index) -> str:
        self._name_deep_parts(*index.values)
        return self._index(index, len(self._scopes) - 1)

    def _name_deep_parts(self, *exprs: Expr) -> None:
        """From the inside out, so that printing never recurses far."""
        for part in walk(*(expr for expr in exprs if expr.depth > _DEEP)):
            if part.depth > _DEEP:
                self._operand(part, user_depth=-1)

    def _depth(self, expr: Expr) -> int:
        for depth in range(len(self._scopes) - 1, self._floor, -1):
            scope = self._scopes[depth]
            if not scope.vars.isdisjoint(expr.vars):
                return depth
            if expr.reads and scope.known and any(part in scope.known for part in walk(expr)):
                return depth
        return self._floor

    def _operand(self, expr: Expr, user_depth: int) -> str:
        if expr.op == "const":
            return _literal(expr)
        if expr.op == "symbol":
            return str(expr.attr)
        if expr.op == "undefined":
            return f"{C_NAMES[expr.dtype]}()"
        for scope in self._scopes:
            if expr in scope.known:
                return scope.known[expr]
        depth = self._depth(expr)
        text = self._spell(expr, depth)
        if depth == user_depth and self._uses[expr] <= 1 and len(text) <= _MAX_INLINE_CHARACTERS:
            return text
        meaning = self.place(expr).name if expr.op == "load" else _NOUNS.get(expr.op, expr.op)
        name, scope = self.fresh("t", meaning), self._scopes[depth]
        scope.lines.append(f"const {C_NAMES[expr.dtype]} {name} = {text};")
        scope.known[expr] = name
        return name

    def _spell(self, expr: Expr, depth: int) -> str:
        op, kind = expr.op, C_NAMES[expr.dtype]
        if op == "load":
            return self._load(expr, depth)
        if is_stored_bits(expr):
            place = self.place(expr.args[0])
            return f"{kind}(load<1>(w, {place.name}, {self._index(place.at, depth)}).bits(0))"
        if op == "index":
            return f"{kind}({self._index(expr.indices[0], depth)})"
        if op == "within":
            return f"within({self._index(expr.indices[0], depth)}, {expr.attr})"
        if op == "select" and expr.args[2].op == "undefined":
            return self._operand(expr.args[1], depth)
        args = [self._operand(arg, depth) for arg in expr.args]
        if op == "select":
            # NVRTC threads jumps through a chain of branches, which takes minutes for 18 links.
            is_chain = any(arm.op == "select" for arm in expr.args[1:]) and not any(map(_LOADS.search, args))
            return f"op_select<{kind}>({', '.join(args)})" if is_chain else "({} ? {} : {})".format(*args)
        if op == "round":
            return (
                args[0]
                if _is_stored_as(expr.args[0], expr.attr)
                else f"round_to<{C_NAMES[expr.attr]}>({args[0]})"
            )
        if op in _COMPARISONS:
            return f"({args[0]} {_COMPARISONS[op]} {args[1]})"
        if op == "div" and not _is_power_of_two(expr.args[1]):
            return f"op_div({args[0]}, {args[1]})"
        if (
            op == "exp"
            and expr.dtype == F32
            and expr.args[0].op == "sub"
            and len(set(expr.args[0].args)) == 1
        ):
            return f"(1 + {args[0]})"  # of 0 or NaN, as for a softmax's top score
        if op in _FLOAT_SYMBOLS and is_float(expr.dtype):
            return f"({args[0]} {_FLOAT_SYMBOLS[op]} {args[1]})"
        return f"op_{op}{f'<{kind}>' * (expr.dtype != expr.args[0].dtype)}({', '.join(args)})"

    def _load(self, access: Expr, depth: int) -> str:
        array, place = access.attr, self.place(access)
        at = self._index(place.at, depth)
        if isinstance(array, Local) and array.parts > 1:
            return f"total<{array.parts}, {array.size}, {combiner(array.op)}>({place.name}, {at})"
        return f"at(w, {place.name}, {at})"

    def place(self, access: Expr) -> Place:
        return self.arrays.place(access.attr, access.indices)

    def _index(self, index: Index, depth: int) -> str:
        wide = (
            sum(abs(k) * max(abs(a.lo), abs(a.hi)) for a, k in index.terms) + abs(index.offset) >= _INT_LIMIT
        )
        parts = []
        for atom, scale in index.terms:
            text = self._atom(atom, depth)
            text = f"i64({text})" if wide else text
            parts.append((scale, text if abs(scale) == 1 else f"{text} * {abs(scale)}"))
        if index.offset or not parts:
            parts.append((index.offset, str(abs(index.offset))))
        text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return text[3:] if parts[0][0] >= 0 else "-" + text[3:]

    def _atom(self, atom: Atom, depth: int) -> str:
        if isinstance(atom, Division):
            function = "quotient" if isinstance(atom, Div) else "modulo"
            return f"{function}<{atom.by}>({self._index(atom.base, depth)})"
        if isinstance(atom, Clamp):
            static = atom.value.op == "index" and not atom.reads
            value = self._index(atom.value.indices[0], depth) if static else self._operand(atom.value, depth)
            return f"clamp<{atom.lo}, {atom.hi}>({value})"
        assert isinstance(atom, Var)
        return atom.name


def combiner(op: str) -> str:
    return op.capitalize()


def _literal(expr: Expr) -> str:
    value, kind = expr.value, C_NAMES[expr.dtype]
    if expr.dtype == BOOL:
        return str(value).lower()
    if not is_float(expr.dtype):
        if expr.dtype == I32 and value >= 0:
            return str(value)
        return f"{kind}({value})" if abs(value) < _INT_LIMIT else f"{kind}({value % 2**64:#x}ull)"
    if not math.isfinite(value):
        bits = int.from_bytes(expr.attr, "little")
        return f"bitcast<{kind}>({f'{bits:#x}u' if expr.dtype == F32 else f'{bits:#x}ull'})"
    text = np.format_float_scientific(expr.dtype.type(value), unique=True, trim="0") + "f" * (
        expr.dtype == F32
    )
    return f"({text})" if text[0] == "-" else text


def _is_stored_as(expr: Expr, dtype: DType) -> bool:
    """Whether it is only ever an element in memory, which rounding to its own type would not change."""
    arms = post_order([expr], lambda part: part.args[1:] if part.op == "select" else ())
    leaves = (arm for arm in arms if arm.op not in ("select", "undefined"))
    return all(arm.op == "load" and stored_type(arm.attr) == dtype for arm in leaves)


def _is_power_of_two(expr: Expr) -> bool:
    """The compiler multiplies by its inverse instead."""
    return expr.op == "const" and is_float(expr.dtype) and abs(math.frexp(expr.value)[0]) == 0.5
