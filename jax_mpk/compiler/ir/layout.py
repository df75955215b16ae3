"""How a buffer's elements lie in memory."""

from collections.abc import Sequence

from jax_mpk.compiler.ir.dtypes import DType
from jax_mpk.compiler.ir.index import ZERO, Index, Var, flatten
from jax_mpk.compiler.ir.rewrite import Rewriter
from jax_mpk.compiler.ir.tasks import Buffer, Local, Mailbox


def locate(buffer: Buffer, indices: Sequence[Index]) -> tuple[Index, int]:
    """An element's position, as a part for the code and a part for the table, such as a layer of a stack."""
    if isinstance(buffer, Mailbox) and (order := buffer.order):
        return flatten([indices[axis] for axis in order], [buffer.shape[axis] for axis in order]), 0
    if isinstance(buffer, Mailbox | Local):
        return flatten(indices, buffer.shape), 0
    fixed = flatten([ZERO if index.terms else index for index in indices], buffer.shape).offset
    return flatten(indices, buffer.shape) - fixed, fixed


def runs_along(address: Index, var: Var) -> bool:
    """Whether neighbouring values of `var` are neighbours in memory."""
    return address.scale_of(var) == 1 or (var.size % 2 == 0 and _start_of_runs(address, var, 2) is not None)


def vector_width(address: Index, var: Var) -> int:
    """Of the widest aligned vectors along `var`."""
    for width in (8, 4, 2):
        start = _start_of_runs(address, var, width) if var.size % width == 0 else None
        if start is not None and start.is_multiple_of(width):
            return width
    return 1


def _start_of_runs(address: Index, var: Var, width: int) -> Index | None:
    run, lane = Var("run", var.size // width), Var("lane", width)
    start = Rewriter({var: run.index * width + lane.index}).index(address) - lane.index
    return None if lane in start.vars else start


def stored_type(buffer: Buffer) -> DType:
    return buffer.stored if isinstance(buffer, Mailbox) else buffer.dtype


def element_bytes(buffer: Buffer) -> int:
    return buffer.cell_bytes if isinstance(buffer, Mailbox) else buffer.dtype.itemsize
