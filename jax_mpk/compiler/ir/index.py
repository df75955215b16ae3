"""Integer index arithmetic with known bounds: sums of variables, quotients and remainders.

Indices are interned, so `is` compares them. Every quotient and remainder has a non-negative
numerator, so C's operators mean what Python's do.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from jax_mpk.compiler.ir.expr import Expr

_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Term:
    """An interned piece of an expression."""

    vars: frozenset[Var]
    reads: bool  # whether its value depends on data
    depth: int  # how deeply its parts nest
    divisions: int = 0  # the quotients and remainders in an index, as it would be printed
    values: tuple[Expr, ...] = ()  # the expressions that are clamped in it, if it is an index or part of one
    rank: int  # orders terms alike in every process, and in every layer of a model
    _key: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> Self:
        key = (cls, *fields)
        term = _interned.get(key)
        if term is None:
            term = super().__new__(cls)
            term._build(*fields)
            _interned[key], term._key = term, key
        return term

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process interns it anew."""
        return self._key[0], self._key[1:]

    def _build(self, *fields: Any) -> None:
        raise NotImplementedError


@cache
def text_rank(text: str) -> int:
    return zlib.crc32(text.encode())


class Atom(Term):
    """A summand of an index. Its value lies in [lo, hi]."""

    lo: int
    hi: int


class Var(Atom):
    """A loop variable that runs over range(size)."""

    def _build(self, *fields: Any) -> None:
        self.name: str
        self.size: int
        self.name, self.size = fields
        self.lo, self.hi = 0, self.size - 1
        self.vars, self.reads, self.rank = frozenset([self]), False, text_rank(self.name)
        self.depth = 0

    @property
    def index(self) -> Index:
        return Index(((self, 1),), 0) if self.size > 1 else ZERO

    def __repr__(self) -> str:
        return self.name


class Division(Atom):
    """What a quotient and a remainder have in common."""

    symbol: str

    def _build(self, *fields: Any) -> None:
        self.base: Index
        self.by: int
        self.base, self.by = fields
        self.lo, self.hi = self._bounds()
        self.vars, self.reads = self.base.vars, self.base.reads
        self.depth, self.values = self.base.depth + 1, self.base.values
        self.divisions = self.base.divisions + 1
        self.rank = hash((ord(self.symbol), self.base.rank, self.by))

    def _bounds(self) -> tuple[int, int]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"({self.base}){self.symbol}{self.by}"


class Div(Division):
    symbol = "/"

    def _bounds(self) -> tuple[int, int]:
        return self.base.lo // self.by, self.base.hi // self.by


class Mod(Division):
    symbol = "%"

    def _bounds(self) -> tuple[int, int]:
        return 0, self.by - 1


class Clamp(Atom):
    """Any integer expression, clamped. This is the only way for data to enter an index."""

    def _build(self, *fields: Any) -> None:
        self.value: Expr
        self.value, self.lo, self.hi = fields
        self.vars, self.reads = self.value.vars, self.value.reads
        self.depth, self.values = self.value.depth + 1, (self.value,)
        self.divisions = self.value.indices[0].divisions if self.value.op == "index" else 0
        self.rank = hash((self.value.rank, self.lo, self.hi))

    def __repr__(self) -> str:
        return f"clamp({self.value}, {self.lo}, {self.hi})"


class Index(Term):
    """`offset + sum(atom * scale)`. Build one with the operators, not the constructor."""

    def _build(self, *fields: Any) -> None:
        self.terms: tuple[tuple[Atom, int], ...]
        self.offset: int
        self.terms, self.offset = fields
        self.lo: int = self.offset
        self.hi: int = self.offset
        self.vars, self.reads, self.depth = frozenset(), False, 0
        for atom, scale in self.terms:
            self.lo += scale * (atom.lo if scale > 0 else atom.hi)
            self.hi += scale * (atom.hi if scale > 0 else atom.lo)
            self.vars |= atom.vars
            self.reads |= atom.reads
            self.depth = max(self.depth, atom.depth)
            self.divisions += atom.divisions
            self.values += atom.values
        self.rank = hash((self.offset, *((a.rank, k) for a, k in self.terms)))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return linear(self.terms + other.terms, self.offset + other.offset)
        return Index(self.terms, self.offset + int(other))

    def __mul__(self, scale: int) -> Index:
        return linear(((a, k * int(scale)) for a, k in self.terms), self.offset * int(scale))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return linear((*self.terms, *((a, -k) for a, k in other.terms)), self.offset - other.offset)
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, by: int) -> Index:
        return _divide(self, int(by))[0]

    def __mod__(self, by: int) -> Index:
        return _divide(self, int(by))[1]

    def scale_of(self, atom: Atom) -> int:
        return next((k for a, k in self.terms if a is atom), 0)

    def is_linear_in(self, var: Var) -> bool:
        return all(a is var or var not in a.vars for a, _ in self.terms)

    def is_multiple_of(self, n: int) -> bool:
        return self.offset % n == 0 and all(k % n == 0 for _, k in self.terms)

    def __repr__(self) -> str:
        parts = [repr(a) if k == 1 else f"{a}*{k}" for a, k in self.terms]
        return "+".join(parts + [str(self.offset)] * (self.offset != 0 or not parts))


def constant(value: int) -> Index:
    return Index((), int(value))


ZERO = constant(0)


def linear(terms: Iterable[tuple[Atom, int]], offset: int = 0) -> Index:
    """The canonical index for a sum of scaled atoms."""
    scales: dict[Atom, int] = {}
    for atom, scale in terms:
        if atom.lo == atom.hi:
            offset += atom.lo * scale
        else:
            scales[atom] = scales.get(atom, 0) + scale
    kept = sorted((item for item in scales.items() if item[1]), key=lambda t: (-abs(t[1]), t[0].rank))
    return Index(tuple(kept), offset)


def _split(index: Index, by: int) -> tuple[Index, Index]:
    """`whole` and `rest` with `index == whole * by + rest` and `0 <= rest.lo < by`."""
    whole = linear((a, k // by) for a, k in index.terms if k % by == 0)
    rest = linear(((a, k) for a, k in index.terms if k % by), index.offset)
    carry = rest.lo // by
    return whole + carry, rest - carry * by


@lru_cache(maxsize=1 << 14)
def _divide(index: Index, by: int) -> tuple[Index, Index]:
    whole, rest = _split(index, by)
    if rest.hi < by:
        return whole, rest
    # Summands too small to carry into a common factor stay out of the division.
    for factor in sorted({math.gcd(k, by) for _, k in rest.terms} - {1}, reverse=True):
        high, low = _split(rest, factor)
        if low.hi < factor:
            quotient, remainder = _divide(high, by // factor)
            return whole + quotient, remainder * factor + low
    return whole + _quotient(rest, by), _remainder(rest, by)


def _quotient(index: Index, by: int) -> Index:
    if len(index.terms) == 1 and index.terms[0][1] == 1:
        atom = index.terms[0][0]
        if isinstance(atom, Div):
            return (atom.base + index.offset * atom.by) // (atom.by * by)
        if isinstance(atom, Mod) and atom.by % by == 0 and index.offset == 0:
            return atom.base // by % (atom.by // by)
    return linear([(Div(index, by), 1)])


def _remainder(index: Index, by: int) -> Index:
    for atom, scale in index.terms:
        if isinstance(atom, Mod) and atom.by * scale % by == 0:
            return (index + linear([(atom, -scale)]) + atom.base * scale) % by
    return linear([(Mod(index, by), 1)])


def rejoined(index: Index) -> Index:
    """Without the splits whose quotient and remainder it only puts together again, as two reshapes do."""
    for atom, scale in index.terms:
        if isinstance(atom, Mod):
            quotient = atom.base // atom.by
            if quotient.terms and all(index.scale_of(a) == k * scale * atom.by for a, k in quotient.terms):
                joined = index + linear([(atom, -scale)]) + (atom.base - quotient * atom.by) * scale
                if index.lo <= joined.lo and joined.hi <= index.hi:
                    return rejoined(joined)
            if wider := _widened(index, atom, scale):
                return rejoined(wider)
    return index


def _widened(index: Index, low: Mod, scale: int) -> Index | None:
    """With one remainder in place of two that are neighbouring digits of the same number."""
    for high, high_scale in index.terms:
        if isinstance(high, Mod) and high_scale == scale * low.by and high.base is low.base // low.by:
            return (
                index + linear([(low, -scale), (high, -high_scale)]) + low.base % (low.by * high.by) * scale
            )
    return None


def _rejoin(index: Index) -> Index:
    """Undoes a split into quotient and remainder wherever both halves are present."""
    for atom, scale in reversed(index.terms):
        if not isinstance(atom, Mod):
            continue
        others, quotient = index + linear([(atom, -scale)]), atom.base // atom.by
        joined = others + (atom.base - quotient * atom.by) * scale
        if _divisions(joined) < _divisions(index):
            return _rejoin(joined)
        if wider := _widened(index, atom, scale):
            return _rejoin(wider)
    return index


def _divisions(index: Index) -> int:
    return sum(1 + _divisions(a.base) for a, _ in index.terms if isinstance(a, Division))


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position of an element."""
    return _flatten(tuple(indices), tuple(shape))


@lru_cache(maxsize=1 << 14)
def _flatten(indices: tuple[Index, ...], shape: tuple[int, ...]) -> Index:
    flat = ZERO
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    joined = _rejoin(flat)
    # A partial join can leave terms that cancel, whose static bounds would overrun the array.
    return joined if flat.lo <= joined.lo and joined.hi <= flat.hi else flat


def unflatten(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The inverse of `flatten`, for a position that is in range."""
    indices = []
    for size in reversed(shape):
        flat, index = _divide(flat, size)
        indices.append(index)
    return tuple(reversed(indices))


def variables(prefix: str, shape: Sequence[int]) -> tuple[Var, ...]:
    return tuple(Var(f"{prefix}{d}", int(size)) for d, size in enumerate(shape))


def indices_of(vars: Iterable[Var]) -> tuple[Index, ...]:
    return tuple(var.index for var in vars)


def sizes_of(vars: Iterable[Var]) -> tuple[int, ...]:
    return tuple(var.size for var in vars)
