"""The table that tells workers what to run. Its layout is defined here, and printed for C++."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_mpk.compiler.emit.arrays import Address
from jax_mpk.compiler.integers import round_up
from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.dtypes import C_NAMES
from jax_mpk.compiler.ir.plan import Memory, Schedule
from jax_mpk.compiler.ir.tasks import Mailbox
from jax_mpk.compiler.target import WARP

# Bytes. A buffer of tokens is often updated in place. Every SM poisons all, which a large cache makes slow.
_POISONED_IN_PLACE = 16 << 20

_ROWS = {
    "StageRow": np.dtype(
        [
            ("function", "u2"),
            ("first_worker", "u2"),
            ("workers", "u4"),
            ("tasks", "u4"),
            ("first_address", "u4"),
        ]
    ),
    # A place in a buffer; in the list of results to poison after a fault, that buffer's end.
    "AddressRow": np.dtype([("offset_low", "u4"), ("offset_high", "u2"), ("buffer", "u2")]),
    # Only the CPU back end reads the waits: a GPU's tasks poll their data, or a counter.
    "WaitListRow": np.dtype([("first", "u4"), ("end", "u4")]),
    "WaitRow": np.dtype([("producer", "u4"), ("first_range", "u4")]),
    "RangeRow": np.dtype([("first", "u4"), ("end", "u4")]),
}


class Table:
    def __init__(
        self, plan: Schedule, memory: Memory, functions: Sequence[int], addresses: Sequence[Sequence[Address]]
    ) -> None:
        stages, wait_lists = [], []
        address_rows: list[tuple[int, int, int]] = []
        waits: list[tuple[int, int]] = []
        ranges: dict[bytes, int] = {}
        range_count = 0
        for stage, function, own in zip(plan.stages, functions, addresses, strict=True):
            stages.append((function, plan.first_worker[stage], stage.workers, stage.tasks, len(address_rows)))
            for buffer, offset in own:
                if isinstance(buffer, Mailbox):
                    at = memory.offsets[buffer] + offset * buffer.cell_bytes
                    address_rows.append(_address_row(memory.parameter_of(buffer), at))
                else:
                    address_rows.append(
                        _address_row(memory.parameters[buffer], offset * buffer.dtype.itemsize)
                    )
            wait_lists.append((len(waits), len(waits) + len(plan.waits[stage])))
            for wait in plan.waits[stage]:
                first = ranges.setdefault(wait.ranges.tobytes(), range_count)
                range_count += len(wait.ranges) * (first == range_count)
                waits.append((plan.position[wait.producer], first))
        poisoned = [
            _address_row(number, buffer.size * buffer.dtype.itemsize)
            for buffer, number in memory.parameters.items()
            if isinstance(buffer, ResultBuffer)
            and (buffer.alias is None or buffer.size * buffer.dtype.itemsize <= _POISONED_IN_PLACE)
        ]
        # A warp reads stages and addresses 32 at a time, and one block of stages ahead.
        self._sections = {
            "stages": _section("StageRow", stages, round_up(len(stages), WARP) + WARP),
            "addresses": _section("AddressRow", address_rows, len(address_rows) + WARP),
            "poisoned": _section("AddressRow", poisoned),
            "wait_lists": _section("WaitListRow", wait_lists),
            "waits": _section("WaitRow", waits),
            "ranges": _section("RangeRow", np.frombuffer(b"".join(ranges), _ROWS["RangeRow"])),
        }

    def words(self) -> NDArray[np.uint32]:
        return np.concatenate([rows.view(np.uint32) for _, rows in self._sections.values()])

    def declarations(self) -> list[str]:
        lines = []
        for name, row in _ROWS.items():
            fields = " ".join(f"{C_NAMES[row[field]]} {field};" for field in row.names or ())
            lines.append(f"struct alignas({row.itemsize}) {name} {{ {fields} }};")
        members = [f"  {row} {name}[{len(rows)}];" for name, (row, rows) in self._sections.items()]
        return [*lines, "struct Table {", *members, "};"]


def _address_row(buffer: int, offset: int) -> tuple[int, int, int]:
    return offset & 0xFFFFFFFF, offset >> 32, buffer


def _section(row: str, rows: Any, length: int = 1) -> tuple[str, NDArray[Any]]:
    padded = np.zeros(max(length, len(rows)), _ROWS[row])
    padded[: len(rows)] = np.array(rows, _ROWS[row])
    return row, padded
