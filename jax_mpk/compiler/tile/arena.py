"""The scratch arena: the runtime's own words, then one mailbox for each stored node."""

from dataclasses import dataclass

from jax_mpk.compiler.ir.dtypes import BF16, F16, F32, DType
from jax_mpk.compiler.ir.graph import Node
from jax_mpk.compiler.machine import round_up

LINE_BYTES = 128
# One line each for the fault word and the fence's counter, then the CPU back end's progress words.
FAULT_AT, FENCE_AT, PROGRESS_AT = 0, LINE_BYTES, 2 * LINE_BYTES
PROGRESS_BYTES = 64


def cell_bytes(dtype: DType) -> int:
    """An element's size in a mailbox. Floats have a NaN to spare as "unwritten"; the rest carry a flag."""
    return dtype.itemsize if dtype in (BF16, F16, F32) else max(4, 2 * dtype.itemsize)


@dataclass(frozen=True)
class Arena:
    offsets: dict[Node, int]
    dtypes: dict[Node, DType]
    nbytes: int

    @classmethod
    def lay_out(cls, dtypes: dict[Node, DType], workers: int) -> "Arena":
        offsets, end = {}, round_up(PROGRESS_AT + workers * PROGRESS_BYTES, LINE_BYTES)
        for node, dtype in dtypes.items():
            offsets[node] = end
            end += round_up(node.size * cell_bytes(dtype), LINE_BYTES)
        return cls(offsets, dtypes, end)
