"""How a buffer's elements lie in memory."""

from collections.abc import Sequence

from jax_mpk.compiler.ir.dtypes import DType
from jax_mpk.compiler.ir.index import ZERO, Index, flatten
from jax_mpk.compiler.ir.tasks import Buffer, Local, Mailbox


def locate(buffer: Buffer, indices: Sequence[Index]) -> tuple[Index, int]:
    """An element's position, as a part for the code and a part for the table, such as a layer of a stack."""
    if isinstance(buffer, Mailbox) and (order := buffer.order):
        return flatten([indices[axis] for axis in order], [buffer.shape[axis] for axis in order]), 0
    if isinstance(buffer, Mailbox | Local):
        return flatten(indices, buffer.shape), 0
    fixed = flatten([ZERO if index.terms else index for index in indices], buffer.shape).offset
    return flatten(indices, buffer.shape) - fixed, fixed


def stored_type(buffer: Buffer) -> DType:
    return buffer.stored if isinstance(buffer, Mailbox) else buffer.dtype


def element_bytes(buffer: Buffer) -> int:
    return buffer.cell_bytes if isinstance(buffer, Mailbox) else buffer.dtype.itemsize
