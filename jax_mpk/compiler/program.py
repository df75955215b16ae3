"""What the compiler hands to the runtime."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax

from jax_mpk.compiler.target import Target


class Output(NamedTuple):
    """Where one result of the jaxpr comes from."""

    kind: Literal["result", "argument"]  # a result of the custom call, or an argument unchanged
    position: int


@dataclass(frozen=True, eq=False)
class Program:
    """One custom call.

    Its operands are the arguments that `operands` picks, then `constants`. Its results are
    `results`, then the arena. A step whose outputs are all arguments has no results and needs no call.
    """

    target: Target
    source: str
    labels: tuple[str, ...]  # one line for each stage, to name it in a fault
    workers: int
    threads: int
    shared_bytes: int
    arena_bytes: int
    operands: tuple[int, ...]
    constants: tuple[Any, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: dict[int, int]  # operand of the call -> result of the call
    outputs: tuple[Output, ...]
    warnings: tuple[str, ...] = ()
    # Under `shard_map`: the axes among which the rank is a position. It follows the jaxpr's arguments.
    mesh_axes: tuple[str, ...] = ()
    ranks: int = 1  # that exchange values, each through a mailbox of its own
    mailbox_bytes: int = 0
