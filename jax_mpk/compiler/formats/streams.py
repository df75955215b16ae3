"""A large operand, as it is read from memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jax_mpk.compiler.formats.codes import Code, Decoding, is_word, part_of, recognise
from jax_mpk.compiler.ir.dtypes import BF16, F16, F32, DType
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, load, round_to, select, symbol, within
from jax_mpk.compiler.ir.graph import Change, Input, Node, Pin, Streamed, axes
from jax_mpk.compiler.ir.index import Index, Var, flatten, indices_of, sizes_of
from jax_mpk.compiler.ir.rewrite import Bindings, Rewriter, substitute

CHUNK_BYTES = 16  # what one asynchronous copy moves
# Below this, an operand is cheaper to read in each task that needs it than to give a stage.
MIN_STREAMED_ELEMENTS = 512
ELEMENT = Var("e", 2)  # gives the symbol for a streamed element something to vary with


def element(dtype: DType) -> Expr:
    return symbol("element", dtype, [ELEMENT.index])


def is_large(node: Node) -> bool:
    return isinstance(node, Input) and node.size >= MIN_STREAMED_ELEMENTS


def stored_operand(editor: Editor, value: Expr, dtype: DType, vars: Sequence[Var], source: str) -> Expr:
    """A load of a copy that a stage stores for the loaders to stream, with its axes in this order."""
    shape = sizes_of(vars)
    body = substitute(value, dict(zip(vars, indices_of(axes(shape)), strict=True)))
    pin = Pin("in an epilogue", tuple(range(len(shape))), is_operand=True)
    return load(
        Streamed(editor.next_number(), shape, dtype, source, body, pin=pin, is_rounded=True), indices_of(vars)
    )


@dataclass(frozen=True)
class Stream:
    """A large operand: an array in memory, but for the elements that this step replaces."""

    raw: Expr  # a load of an input
    changed: Expr  # where `fresh` stands in for `raw`
    fresh: Expr
    decode: Expr  # the operand's value, from the symbol `element`, and `part_of` if it holds several

    @property
    def decoding(self) -> Decoding:
        return recognise(self.decode, self.dtype)

    @property
    def code(self) -> Code:
        return self.decoding.code

    @property
    def is_quantised(self) -> bool:
        return self.dtype.itemsize == 1 or is_word(self.dtype)

    def decodes_to(self, dtype: DType) -> bool:
        """Whether tensor cores can take its numbers in this type, exactly."""
        code, _, table = self.decoding
        if dtype not in (BF16, F16):
            return False
        if code.kind == "Other":
            return self.dtype == F32 and self.decode is round_to(element(F32), dtype)
        if code.kind == "Verbatim":
            return dtype == self.dtype
        with np.errstate(over="ignore"):
            return np.array_equal(np.array(table).astype(dtype), table)

    @property
    def is_elementwise(self) -> bool:
        return self.decode.vars <= {ELEMENT}

    @property
    def dtype(self) -> DType:
        return self.raw.attr.dtype

    @property
    def is_bounded(self) -> bool:
        """Whether its type is too small for a sum of its elements to come near overflow."""
        return self.dtype not in (BF16, F32)

    @property
    def address(self) -> Index:
        return flatten(self.raw.indices, self.raw.attr.shape)

    @property
    def is_verbatim(self) -> bool:
        return self.decode.op == "symbol"

    @property
    def loads(self) -> tuple[Expr, ...]:
        return (self.raw,)

    @property
    def stack_vars(self) -> frozenset[Var]:
        """Those that pick one of several matrices, which no task may mix."""
        return frozenset()

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.raw, self.changed, self.fresh

    @property
    def patched(self) -> Expr:
        """Its stored element after this step."""
        return select(self.changed, self.fresh, self.raw)

    def at(self, bindings: Bindings) -> "Stream":
        move = Rewriter(bindings)
        raw = load(self.raw.attr, [move.index(index) for index in self.raw.indices])
        return Stream(raw, move(self.changed), move(self.fresh), move(self.decode))

    def mapped(self, change: Change) -> "Stream":
        return Stream(change(self.raw), change(self.changed), change(self.fresh), self.decode)

    def unpacked(self, var: Var, parts: int) -> "Stream | None":
        """The same with a part in its decoding, if each element holds so many neighbours along `var`."""
        if var.size % parts:
            return None
        start = Var("whole", var.size // parts).index * parts
        each = [self.at({var: start + part}) for part in range(parts)]
        if not all(own.address is each[0].address and own.is_elementwise for own in each):
            return None
        decode = each[-1].decode
        for part in reversed(range(parts - 1)):
            decode = select(within(part_of(parts).index, part + 1), each[part].decode, decode)
        return replace(self, decode=decode)

    @property
    def packings(self) -> tuple[int, ...]:
        """How many numbers an element might hold: nibbles, or a word's bytes."""
        return (2,) if self.dtype.itemsize == 1 else (8, 4) if is_word(self.dtype) else ()

    def is_chunked_along(self, var: Var, parts: int = 1) -> bool:
        """Whether `var` runs through whole, aligned chunks of memory, `parts` steps to an element."""
        width = CHUNK_BYTES // self.dtype.itemsize
        if var.size % (width * parts):
            return False
        chunk, lane = Var("chunk", var.size // (width * parts)), Var("lane", width)
        start = self.at({var: (chunk.index * width + lane.index) * parts}).address - lane.index
        return lane not in start.vars and start.is_multiple_of(width)
