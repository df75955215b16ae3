"""The prefix cache: a tree with a node for each page of tokens that has been computed. No JAX."""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .block_pool import BlockPool

Tokens = bytes  # of 32-bit ids: a tuple would take ten times the memory, for each page of a large pool


@dataclass(eq=False, slots=True)
class Node:
    """These tokens, after those of its parents. It lasts as long as its page, and may have other blocks."""

    tokens: Tokens
    parent: Node | None
    blocks: dict[BlockPool, int] = field(default_factory=dict)
    children: dict[Tokens, Node] = field(default_factory=dict)
    ordered: list[Tokens] = field(default_factory=list)  # the children's tokens, sorted

    def attach(self, pool: BlockPool, block: int) -> None:
        """For a held block that nobody will write again."""
        if self.blocks.get(pool, block) != block:
            pool.uncache(self.blocks[pool])
        self.blocks[pool], pool.cached[block] = block, self


class Match(NamedTuple):
    """The longest cached prefix of some tokens."""

    whole: list[Node]  # whose pages can be shared
    partial: int | None  # one more page, which must be copied before it is written
    length: int


class PrefixIndex:
    """Only texts with the same cache salt have the same keys and values for the same tokens."""

    def __init__(self, pages: range, page_size: int) -> None:
        self.pages, self._size = BlockPool(pages, self.evict), page_size
        self._roots: dict[Hashable, Node] = {}

    def match(self, salt: Hashable, tokens: Sequence[int]) -> Match:
        node, whole = self._roots.get(salt), list[Node]()
        while node is not None:
            start = len(whole) * self._size
            wanted = _packed(tokens[start : start + self._size])
            if start + self._size > len(tokens) or wanted not in node.children:
                at = bisect.bisect(node.ordered, wanted)
                near = [(_shared(wanted, other), other) for other in node.ordered[max(at - 1, 0) : at + 1]]
                length, best = max(near, default=(0, b""))
                return Match(
                    whole, node.children[best].blocks[self.pages] if length else None, start + length
                )
            whole.append(node := node.children[wanted])
        return Match([], None, 0)

    def insert(self, salt: Hashable, tokens: Sequence[int], length: int, pages: Sequence[int]) -> Node:
        """Notes that held pages have the first `length` tokens, one or more. Gives the last one's node."""
        done, cached = length // self._size, self.pages.cached
        while done and pages[done - 1] not in cached:
            done -= 1
        node: Node = cached[pages[done - 1]] if done else self._roots.setdefault(salt, Node(b"", None))
        for start, page in zip(range(done * self._size, length, self._size), pages[done:], strict=False):
            own = _packed(tokens[start : min(start + self._size, length)])
            if own not in node.children:
                node.children[own] = Node(own, node)
                bisect.insort(node.ordered, own)
            node = node.children[own]
            # An idle twin could be evicted, and would take the snapshots and windows below it along.
            if not node.blocks or not self.pages.holders(node.blocks[self.pages]):
                node.attach(self.pages, page)
        return node

    def evict(self, pool: BlockPool, node: Node) -> None:
        """Takes a node's block from it. Without its page, the node goes, with all that follow it."""
        if pool is not self.pages:
            return pool.uncache(node.blocks.pop(pool))
        parent = node.parent
        assert parent is not None
        del parent.children[node.tokens], parent.ordered[bisect.bisect_left(parent.ordered, node.tokens)]
        if parent.parent is None and not parent.children:
            self._roots = {salt: root for salt, root in self._roots.items() if root is not parent}
        unreachable = [node]
        while unreachable:
            node = unreachable.pop()
            unreachable += node.children.values()
            node.children.clear()  # or it would wait for the collector of cycles
            for each, block in node.blocks.items():
                each.uncache(block)


def _packed(tokens: Sequence[int]) -> Tokens:
    return array("I", tokens).tobytes()


def _shared(a: Tokens, b: Tokens) -> int:
    pairs = list(zip(array("I", a), array("I", b), strict=False))
    return next((at for at, (x, y) in enumerate(pairs) if x != y), len(pairs))
