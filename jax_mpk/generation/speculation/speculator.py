"""Keeps the policy of the requests that decode together, and tells it what each batch gave them. No JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..scheduler import Batch, RequestState
from .policy import ChunkLengths, SpeculationPolicy
from .replay import LookupReplay

_REPLAYED = 4  # requests of a batch, since each takes the host a pass over its text


class Gain(NamedTuple):
    state: RequestState
    steps: int
    tokens: int


class Speculator:
    """A request that overlaps no other starts afresh, so its switches follow from its own text."""

    def __init__(
        self,
        cost_of: Callable[[Sequence[Any]], float],
        most_tokens: int,
        lengths: ChunkLengths,
        looks_up: bool,
        is_host_slow: bool = False,
    ) -> None:
        self._cost_of, self._most_tokens, self._lengths = cost_of, most_tokens, lengths
        self._looks_up, self._is_host_slow = looks_up, is_host_slow
        self._replays: WeakKeyDictionary[RequestState, LookupReplay] = WeakKeyDictionary()
        self.cost: float | None = None  # for the latest batch that could speculate

    def policy_for(self, ready: Sequence[RequestState]) -> SpeculationPolicy:
        cost = self._cost_of([state.request for state in ready])
        policy = next((state.policy for state in ready if state.policy), None)
        if policy is None:
            policy = SpeculationPolicy(cost, self._most_tokens, self._lengths, self._looks_up)
            if self._is_host_slow:  # a try's single steps wait for it
                policy.consider_prompt(max(len(state.tokens) for state in ready))
        policy.reprice(cost)
        for state in ready:
            state.policy = policy
        self.cost = cost if cost < float("inf") else self.cost
        return policy

    def report(self, batch: Batch, gains: Sequence[Gain]) -> None:
        """Once the batch's tokens are in their texts."""
        gains = [gain for gain in gains if gain.steps and not gain.state.has_ended]
        if not gains or not (policy := gains[0].state.policy):
            return
        if not batch.speculates:
            left = max(state.limit - state.planned for state, *_ in gains)
            policy.stepped(batch.steps, left, lambda: list(map(self._missed, gains[:_REPLAYED])))
        elif batch.decodes[0].length > 1:
            policy.speculated(fmean(gain.steps for gain in gains), fmean(gain.tokens for gain in gains))

    def _missed(self, gain: Gain) -> list[int]:
        replay = self._replays.setdefault(gain.state, LookupReplay(self._most_tokens - 1))
        return replay.since(gain.state.tokens, max(len(gain.state.tokens) - gain.tokens, 1))
