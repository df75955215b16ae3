"""Whether a value is in memory. Nothing else decides it."""

from collections.abc import Iterable, Mapping
from enum import Enum

from jax_mpk.compiler.ir.dataflow import Dataflow, ResultBuffer, Write, Written, is_heavy
from jax_mpk.compiler.ir.dtypes import DType, compute_type
from jax_mpk.compiler.ir.expr import Expr, round_to
from jax_mpk.compiler.ir.graph import Input, Map, Node, Reduce, Sorted
from jax_mpk.compiler.ir.index import Index, flatten, unflatten
from jax_mpk.compiler.ir.rewrite import COSTLY_OPS, walk
from jax_mpk.compiler.ir.tasks import Buffer, DeviceBuffer, Mailbox
from jax_mpk.compiler.passes.tile import Grid, Tiled
from jax_mpk.compiler.target import Tuning

_MAX_BARRIERS = 32


class Home(Enum):
    INPUT = "it is in memory before the step"
    STAGE = "one stage computes it, and every reader loads it"
    ASIDE = "readers of the next level recompute it, and later ones load it from a stage that ran meanwhile"
    READERS = "each reader recomputes it"


class Homes:
    """The home of every node, and the buffers of those in memory."""

    def __init__(self, tiled: Tiled, tuning: Tuning) -> None:
        self._flow, self._grids = tiled.flow, tiled.grids
        self._homes = _choose_homes(tiled.flow, tiled.grids, tuning)
        self._mailboxes: dict[Node, Mailbox] = {}
        self._owners: dict[DeviceBuffer, Node] = {}
        self._loaded: set[Node] = set()
        self._stored: set[Buffer] = set()
        self._copies: dict[Node, list[ResultBuffer]] = {}

    def __getitem__(self, node: Node) -> Home:
        return self._homes[node]

    def is_loaded(self, node: Node, level: int) -> bool:
        """Whether a stage of this level finds `node` in memory."""
        if self[node] is Home.ASIDE:  # waiting for a stage of the reader's own level would add a hop
            return self._flow.level[node] + 1 < level
        return self[node] is not Home.READERS

    def evict(self, node: Node) -> None:
        """Gives a stage to a node that does not fit in some reader, or on which its readers must agree."""
        self._homes[node] = Home.STAGE

    def buffer(self, node: Node) -> DeviceBuffer:
        if isinstance(node, Input):
            return node
        if isinstance(node, Written):
            return node.write.result
        if node not in self._mailboxes:
            fields = node.shape, node.dtype, self._stored_type(node), node.source, self._order(node)
            self._mailboxes[node] = Mailbox(str(node), *fields)
            self._owners[self._mailboxes[node]] = node
        return self._mailboxes[node]

    def cell_bytes(self, node: Node) -> int:
        """Of one of its elements in memory, roughly."""
        return (node.dtype if isinstance(node, Input) else self._stored_type(node)).itemsize

    def note_stored(self, buffers: Iterable[Buffer]) -> None:
        self._stored.update(buffers)

    def is_stored(self, node: Node) -> bool:
        return self._mailboxes.get(node) in self._stored

    def needs_setting_aside(self, node: Node) -> bool:
        """Whether a finished stage loads it, and none stores it yet."""
        return self[node] is Home.ASIDE and node in self._loaded and not self.is_stored(node)

    def is_sorted(self, buffer: DeviceBuffer) -> bool:
        return isinstance(self._owners.get(buffer), Sorted)

    def is_beside(self, buffer: DeviceBuffer, level: int) -> bool:
        """Whether it is filled while the operations of this level run."""
        node = self._owners.get(buffer)
        return node is not None and self._flow.level[node] == level and self._flow.is_known_beside(node)

    def require(self, buffer: DeviceBuffer) -> Node | None:
        """Notes that a finished stage loads `buffer`. Gives the node that must be stored in it, if any."""
        if node := self._owners.get(buffer):
            self._loaded.add(node)
        return node

    def forward(self, write: Write) -> Node | None:
        """If a write only copies a node that has a stage, has that stage store the result too."""
        value, result = write.value, write.result
        if result.alias or value.op != "load" or value.attr.size != write.size:
            return None
        is_in_order = flatten(value.indices, value.attr.shape) is flatten(write.indices, result.shape)
        node: Node = value.attr
        if not is_in_order or self[node] is not Home.STAGE:
            return None
        self._copies.setdefault(node, []).append(result)
        return node

    def destinations(
        self, node: Node, indices: tuple[Index, ...], value: Expr
    ) -> list[tuple[DeviceBuffer, tuple[Index, ...], Expr]]:
        """Where an element of a stage's node goes: its mailbox, results, or both."""
        found: list[tuple[DeviceBuffer, tuple[Index, ...], Expr]] = []
        if node in self._loaded:
            found.append((self._mailboxes[node], indices, value))
        dtype = self._stored_type(node)
        for result in self._copies.get(node, ()):
            at = unflatten(flatten(indices, node.shape), result.shape)
            found.append((result, at, value if result.dtype == dtype else round_to(value, dtype)))
        return found

    def mailboxes(self) -> list[Mailbox]:
        return [self._mailboxes[node] for node in self._flow.order if node in self._loaded]

    def _stored_type(self, node: Node) -> DType:
        """The narrowest type that holds the value which other stages get by recomputing `node`."""
        is_exact = isinstance(node, Map) and (
            ((body := node.body).op == "round" and body.attr == node.dtype)
            or (body.op == "load" and isinstance(body.attr, Input) and body.attr.dtype == node.dtype)
        )
        return node.dtype if is_exact or node in self._grids or node.is_rounded else compute_type(node.dtype)

    def _order(self, node: Node) -> tuple[int, ...] | None:
        if node.pin or node not in self._grids:
            return node.pin.order if node.pin else None
        # Whatever order a contraction gives its result, the next one reads along its columns.
        anchor = self._grids[node].anchor
        has_column = [anchor.column in index.vars for index in anchor.indices]
        return tuple(sorted(range(len(has_column)), key=has_column.__getitem__))


def _operands(flow: Dataflow) -> list[Node]:
    return [node for node in flow.order if node.pin and node.pin.is_operand]


def _choose_homes(flow: Dataflow, grids: Mapping[Node, Grid], tuning: Tuning) -> dict[Node, Home]:
    """A home aside bounds the recomputation of a residual stream, and computes rotary angles once."""
    prologues = set(filter(is_heavy, flow.order))
    for node in reversed(flow.order):
        if node in prologues:
            prologues.update(node.operands)
    largest_aside = max([tuning.aside_elements, *(node.size for node in _operands(flow))])
    homes: dict[Node, Home] = {}
    cost: dict[Node, int] = {}  # 0: a little work on arguments; 1: one load from the arena; 2: more
    barriers: dict[Node, int] = {}  # reductions that a task would run one after another to recompute it
    for node in flow.order:
        for operand in node.operands if isinstance(node, Reduce) else ():
            if barriers.get(operand, 0) >= _MAX_BARRIERS:
                homes[operand], cost[operand], barriers[operand] = Home.STAGE, 1, 0
        in_turn = max((barriers.get(operand, 0) for operand in node.operands), default=0)
        if isinstance(node, Input):
            homes[node], cost[node] = Home.INPUT, 0
        elif node.pin or node in grids:
            homes[node], cost[node] = Home.STAGE, 1
        else:
            own = _cost_to_recompute(node, cost)
            is_read_later = any(flow.level[reader] > flow.level[node] for reader in flow.consumers[node])
            # Light stages divide a large node among their tasks, so they repeat little by recomputing it.
            is_repeated = (
                node in prologues or node.size <= tuning.aside_light_elements or not flow.level[node]
            )
            is_aside = own == 2 and is_read_later and is_repeated and node.size <= largest_aside
            is_aside &= not _is_a_search(node)
            homes[node], cost[node] = (Home.ASIDE, 1) if is_aside else (Home.READERS, own)
            barriers[node] = 0 if is_aside or is_heavy(node) else in_turn + isinstance(node, Reduce)
    return homes


def _is_a_search(node: Node) -> bool:
    """Of a short list, which is there to spare a table of every answer."""
    return any(isinstance(operand, Sorted) and 2 * operand.size <= node.size for operand in node.operands)


def _cost_to_recompute(node: Node, cost: Mapping[Node, int]) -> int:
    if not isinstance(node, Map):
        return 2 * isinstance(node, Reduce)
    parts = walk(node.body)
    gathers = any(index.reads for part in parts if part.op == "load" for index in part.indices)
    own = 2 * ((gathers and node.size > 1) or any(part.op in COSTLY_OPS for part in parts))
    return min(2, own + sum(cost[part.attr] for part in parts if part.op == "load"))
