"""What the scheduler knows of a request, and the immutable batch that it makes of several."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..kv_cache.manager import Allocation, Copy
from ..speculation.policy import SpeculationPolicy


@dataclass(eq=False)
class RequestState:
    """Only the scheduler changes it, but for what follows its request: tokens, is_masked and scored."""

    request: Any
    tokens: list[int]  # the prompt, and what has come back after it
    limit: int  # the length at which it ends
    salt: Hashable = None  # for the prefix cache
    sequel: tuple[int, Hashable] | None = None  # a further limit, and the salt to recompute it under
    policy: SpeculationPolicy | None = None  # which it shares with those that decode beside it
    arrival: int = 0  # its place in line, which it keeps when it is recomputed
    held: Allocation | None = None  # while it runs
    computed: int = 0  # those of the tokens whose keys and values are in place, or will be by the next batch
    planned: int = 0  # the most that its length can be, once the batches in flight are done
    in_flight: int = 0  # batches in which it decodes
    is_fresh: bool = True  # whether the device has yet to get its last token
    is_speculating: bool = False  # in the batch that was sent last
    is_suspect: bool = False  # it was prefilled beside others, and some of them were not finite
    is_masked: bool = False  # the host has a say in each of its tokens
    scored: int | None = None  # while its prompt is being scored: the tokens whose logits have come back
    has_ended: bool = False
    reused: int | None = None  # its prefix-cache hit, when it was first admitted

    @property
    def to_prefill(self) -> int:
        """The last token is left to a decode step, so that prefill needs no logits and no sampler."""
        return len(self.tokens) - 1 - self.computed if self.is_fresh and not self.has_ended else 0


class Entry(NamedTuple):
    """One request's part in a batch: `length` tokens from position `start` on, in rows from `offset` on."""

    state: RequestState
    slot: int
    start: int  # where it speculates, at most
    length: int  # where it speculates, the most nodes of its tree
    offset: int
    limit: int
    tokens: tuple[int, ...]  # to prefill. To decode: its whole text, or nothing if the device has that
    pages: tuple[int, ...]
    window_pages: tuple[int, ...]
    is_fresh: bool = False  # it decodes for the first time since it was admitted


class Batch(NamedTuple):
    """A chunk of decode steps; or one mixed step, whose spare rows prefill; or a prefill pass by XLA."""

    copies: tuple[Copy, ...]  # to run first
    decodes: tuple[Entry, ...]
    prefills: tuple[Entry, ...]
    steps: int  # 0 in a prefill pass
    size: int = 0  # with prefills, the rows that the tokens are padded to
    speculates: bool = False
    lanes: int = 0  # in a mixed step, the rows that are sampled
    scores: bool = False  # a pass that gives its tokens' logprobs
