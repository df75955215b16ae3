"""The nodes that stream a large operand through the ring. Each anchors a stage."""

from dataclasses import dataclass, replace

from jax_mpk.compiler.ir.dtypes import DType
from jax_mpk.compiler.ir.expr import Expr, load, symbol
from jax_mpk.compiler.ir.graph import Node
from jax_mpk.compiler.ir.index import Index, Var, flatten
from jax_mpk.compiler.ir.rewrite import Bindings, Rewriter

CHUNK_BYTES = 16  # what one asynchronous copy moves
K_BLOCK = 32  # how far along k one warp multiplies at a time
_MAX_SPLITS = 32
ELEMENT = Var("e", 2)  # gives the symbol for a streamed element something to vary with


@dataclass(frozen=True)
class Stream:
    """A large operand: an array in memory, but for the elements that this step replaces."""

    raw: Expr  # a load of an input
    changed: Expr  # where `fresh` stands in for `raw`
    fresh: Expr
    decode: Expr  # the operand's value, from the symbol `element`

    @property
    def dtype(self) -> DType:
        return self.raw.attr.dtype

    @property
    def address(self) -> Index:
        return flatten(self.raw.indices, self.raw.attr.shape)

    @property
    def is_verbatim(self) -> bool:
        return self.decode.op == "symbol"

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.raw, self.changed, self.fresh

    def at(self, bindings: Bindings) -> "Stream":
        move = Rewriter(bindings)
        raw = load(self.raw.attr, [move.index(index) for index in self.raw.indices])
        return replace(self, raw=raw, changed=move(self.changed), fresh=move(self.fresh))

    def is_chunked_along(self, var: Var) -> bool:
        """Whether `var` runs through whole, aligned chunks of memory."""
        width = CHUNK_BYTES // self.dtype.itemsize
        if var.size % width:
            return False
        chunk, lane = Var("chunk", var.size // width), Var("lane", width)
        start = self.at({var: chunk.index * width + lane.index}).address - lane.index
        return lane not in start.vars and start.is_multiple_of(width)


def possible_splits(depth: int, element_bytes: int) -> list[int]:
    """The numbers of equal parts that k can be cut into, leaving whole chunks of such elements."""
    chunk = CHUNK_BYTES // element_bytes
    return [1] + [n for n in range(2, _MAX_SPLITS + 1) if depth % (n * chunk) == 0 and depth // n >= K_BLOCK]


def element(dtype: DType) -> Expr:
    return symbol("element", dtype, [ELEMENT.index])


@dataclass(eq=False, repr=False)
class Product(Node):
    """Its element (g, m, n) is `scale(g, m, n) * sum over k of x(g, m, k) * weight(g, n, k)`."""

    g: Var
    m: Var
    n: Var
    k: Var
    x: Expr
    x_dtype: DType  # the weight's where tensor cores may multiply them, else float32
    weight: Stream
    k_major: bool  # whether memory runs along k, as in [out, in], or along n
    scale: Expr

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return self.x, self.weight.raw, self.scale


@dataclass(eq=False, repr=False)
class Attention(Node):
    """The parts of a softmax-weighted sum over cache slots s, for each group g and row m.

    With `top` the row's highest score and `p = exp(score - top)`, the element (g, m, v) is the sum
    of `p * weight * value(g, s, v)`. Two more columns follow: `top`, and the sum of `p`.
    """

    g: Var
    m: Var
    s: Var
    k: Var
    v: Var
    query: Expr  # over g, m, k
    query_dtype: DType  # as for a product's x
    key: Stream  # over g, s, k
    score: Expr  # over g, m, s and the symbol `logit`, the product of query and key
    weight: Expr  # over g, m, s
    weight_dtype: DType  # the value's where tensor cores may multiply them, else float32
    value: Stream  # over g, s, v
    tile_slots: int
    span: tuple[Expr, Expr]  # over g: the first tile to visit, and one past the last

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return self.query, *self.key.exprs, self.score, self.weight, *self.value.exprs, *self.span

    @property
    def tiles(self) -> int:
        return -(-self.s.size // self.tile_slots)

    @property
    def slot_bytes(self) -> int:
        return self.k.size * self.key.dtype.itemsize + self.v.size * self.value.dtype.itemsize


Heavy = Product | Attention
