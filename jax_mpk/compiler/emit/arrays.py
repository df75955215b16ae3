"""Names the arrays of one routine. It finds device buffers by number, so that layers share its text."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_mpk.compiler.emit.comments import comment
from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.dtypes import C_NAMES
from jax_mpk.compiler.ir.index import Index
from jax_mpk.compiler.ir.layout import locate, stored_type
from jax_mpk.compiler.ir.plan import Memory
from jax_mpk.compiler.ir.tasks import Buffer, DeviceBuffer, Local, Mailbox, Stage
from jax_mpk.compiler.text.expressions import type_of


class Address(NamedTuple):
    buffer: DeviceBuffer
    offset: int  # in elements


class Place(NamedTuple):
    name: str
    at: Index
    offset: int  # already in the array's address


class Arrays:
    def __init__(self, stage: Stage, memory: Memory) -> None:
        self._stage, self._memory = stage, memory
        self.addresses: dict[Address, str] = {}
        self._numbers: dict[Address, int] = {}
        self._first_elements: dict[Buffer, int] = {}
        for read in (read for read in stage.reads if isinstance(read.buffer, Mailbox)):
            first = locate(read.buffer, read.indices)[0].offset
            self._first_elements[read.buffer] = min(first, self._first_elements.get(read.buffer, first))
        self._declarations: dict[str, str] = {}

    def place(self, buffer: Buffer, indices: Sequence[Index]) -> Place:
        index, offset = locate(buffer, indices)
        if isinstance(buffer, Mailbox):
            # Layers that each take their own slice of one mailbox then share a routine.
            first = self._first_elements.get(buffer, 0)
            offset = first if 0 < first < math.prod(buffer.shape) else 0
            index -= offset
        return Place(self.name(buffer, offset), index, offset)

    def name(self, buffer: Buffer, offset: int = 0) -> str:
        kind = C_NAMES[stored_type(buffer)]
        if isinstance(buffer, Local):
            name, value = buffer.name, f"w.local<{kind}>({self._memory.offsets[buffer]})"
        else:
            address = Address(buffer, offset)
            number = self._numbers.setdefault(address, len(self._numbers))
            form = {Mailbox: "Mailbox", ResultBuffer: "Result"}.get(type(buffer), "Argument")
            name, value = f"{form.lower()}{number}", f"addresses.get<{form}<{kind}>>({number})"
            self.addresses[address] = name
        self._declarations[name] = f"const auto {name} = {value};"
        return name

    def take_declarations(self) -> list[str]:
        """The declarations of the arrays named since the last call."""
        taken, self._declarations = list(self._declarations.values()), {}
        return taken

    def roles(self) -> dict[str, str]:
        """A name for each array that says what part it plays in this stage."""
        roles = {
            a.buffer: "received" if isinstance(a.buffer, Mailbox) else "input" for a in self._stage.reads
        }
        roles |= {a.buffer: "sent" if isinstance(a.buffer, Mailbox) else "output" for a in self._stage.writes}
        for role, raws in self._stage.call.streams.items() if self._stage.call else ():
            roles |= {raw.attr: role for raw in raws}
        return {
            name: f"{roles.get(at.buffer, 'counter')}{self._numbers[at]}"
            for at, name in self.addresses.items()
        }

    def legend(self) -> list[str]:
        roles, lines = self.roles(), []
        for (buffer, _), name in self.addresses.items():
            source = buffer.source if isinstance(buffer, Mailbox) else None
            lines.append(comment(f"{roles[name]}: {type_of(buffer)}, {buffer} in the task IR", source))
        return lines
