"""Names the arrays of one routine. Buffers become numbered slots, so that layers share its text."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_mpk.compiler.fuse.writes import Output
from jax_mpk.compiler.ir.dtypes import C_NAMES, DType
from jax_mpk.compiler.ir.graph import Input, Node
from jax_mpk.compiler.ir.index import ZERO, Index, flatten
from jax_mpk.compiler.tile.arena import Arena, cell_bytes
from jax_mpk.compiler.tile.stage import Buffer, Local


class Slot(NamedTuple):
    buffer: Buffer
    offset: int  # in elements


class Place(NamedTuple):
    name: str
    at: Index
    offset: int  # already in the slot's address


def locate(array: Local | Buffer, indices: Sequence[Index]) -> tuple[Index, int]:
    """An element's position, as a part for the code and a part for the table, such as a layer of a stack."""
    if isinstance(array, Node) and (order := array.storage_order):
        return flatten([indices[axis] for axis in order], [array.shape[axis] for axis in order]), 0
    if not isinstance(array, Input | Output):
        return flatten(indices, array.shape), 0
    fixed = flatten([ZERO if index.terms else index for index in indices], array.shape).offset
    return flatten(indices, array.shape) - fixed, fixed


def is_mailbox(array: Local | Buffer) -> bool:
    return isinstance(array, Node) and not isinstance(array, Input)


class Arrays:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.slots: dict[Slot, int] = {}
        self._declarations: dict[str, str] = {}

    def place(self, array: Local | Buffer, indices: Sequence[Index]) -> Place:
        index, offset = locate(array, indices)
        return Place(self.name(array, offset), index, offset)

    def name(self, array: Local | Buffer, offset: int = 0) -> str:
        kind = C_NAMES[self.dtype(array)]
        if isinstance(array, Local):
            name, value = array.name, f"w.local<{kind}>({array.offset})"
        else:
            number = self.slots.setdefault(Slot(array, offset), len(self.slots))
            form = "Mailbox" if is_mailbox(array) else "Result" if isinstance(array, Output) else "Argument"
            name, value = f"{form.lower()}{number}", f"slots.get<{form}<{kind}>>({number})"
        self._declarations[name] = f"const auto {name} = {value};"
        return name

    def dtype(self, array: Local | Buffer) -> DType:
        return self._arena.dtypes.get(array, array.dtype) if isinstance(array, Node) else array.dtype

    def element_bytes(self, array: Local | Buffer) -> int:
        return cell_bytes(self.dtype(array)) if is_mailbox(array) else array.dtype.itemsize

    def take_declarations(self) -> list[str]:
        """The declarations of the arrays named since the last call."""
        taken, self._declarations = list(self._declarations.values()), {}
        return taken
