"""Decides when a batch speculates, and when it takes plain steps. No JAX, and no clock.

Everything is counted in plain steps: a token is worth one, and a speculative step costs `cost`. In a batch,
tokens are the mean over its requests. The decisions follow from that cost and the texts alone. They
must, since in 16 bits the two kinds of step round differently, and a switch at another token could change
the text.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

_STAKE = 1.5  # what a new stretch of speculation may lose
_MOST_BALANCE = 8  # of its gains, what it may lose again before it ends; more where steps are dear
_SWITCH = 3  # about what going there and back costs, since the device waits for the host each time
_FEWEST_LEFT = 16  # tokens that can repay that
_DEAR_COST, _SHORT_PROMPT = 1.5, 96

_LEAST_PROMISE, _MOST_PROMISE = 6, 48  # what lookup must have missed before it resumes
_PROBE_SHARE = 0.015  # of the time, for trying a draft again
_USUAL_TOKENS = 3  # that a step gives with a good draft
_LEAST_PAUSE, _MOST_PAUSE = 16, 512  # tokens between such tries

# For some of the requests, the tokens that speculative steps would have given in place of a plain chunk.
Missed = Callable[[], Sequence[Sequence[int]]]


class ChunkLengths(NamedTuple):
    """The chunks that are compiled, by their number of steps, in rising order from 1."""

    plain: tuple[int, ...]
    speculative: tuple[int, ...] = ()


class SpeculationPolicy:
    """For requests whose times overlap. Unless prompts say otherwise, they speculate until a stake is lost.

    If it `replays`, it resumes when the plain texts show that draft tokens would have paid. If not, it tries
    again after a pause. Either takes longer each time that speculation has lost.
    """

    def __init__(self, cost: float, most_tokens: int, lengths: ChunkLengths, replays: bool = False) -> None:
        self.cost, self._most_tokens, self._lengths, self._replays = cost, most_tokens, lengths, replays
        self.wants_drafts = self._has_speculated_last = self._can_pay
        self._has_speculated = self._is_wary = False

        self._balance, self._gain = _STAKE, 0.0  # of this stretch of speculation
        self._steps, self._tokens = 0.0, 0.0  # of all of them
        self._plain_tokens, self._promise = 0, 0.0  # of this stretch of plain steps
        self._needed_promise, self._pause = _LEAST_PROMISE / 2, 0.0  # the first loss doubles them

    @property
    def _can_pay(self) -> bool:
        return self.cost < self._most_tokens

    @property
    def _most_balance(self) -> float:
        return max(_MOST_BALANCE, 2 * self.cost)

    @property
    def _first_pause(self) -> float:
        applies = self._is_wary and self.cost > _USUAL_TOKENS and not self._has_speculated
        return (_SWITCH + _STAKE + self.cost) / _PROBE_SHARE if applies else 0

    def consider_prompt(self, length: int) -> None:
        """Starts with plain steps where a try is dear and likely to fail.

        Lookup is likely to if the prompt holds little to copy, and a draft if it must beat a good one.
        """
        self._is_wary = not self._replays
        if self._first_pause:
            self.wants_drafts = self._has_speculated_last = False
        if self._replays and self.cost > _DEAR_COST and length < _SHORT_PROMPT:
            self.wants_drafts = self._has_speculated_last = False
            self._needed_promise = _LEAST_PROMISE
            self._plain_tokens = self._lengths.plain[-1]  # short chunks would wait for the host too

    def reprice(self, cost: float) -> None:
        """The cost changes with the batch's size. A pause ends if the draft has gained more than that."""
        if cost < self.cost and cost * self._steps < self._tokens:
            self._pause = min(self._pause, _LEAST_PAUSE)
        self.cost = cost
        if self.wants_drafts and not self._can_pay:  # which is no loss to back off from
            self.wants_drafts = self._has_speculated_last = False

    def steps(self, left: int) -> int:
        """The length of the next chunk, for a text that lacks so many tokens."""
        if self.wants_drafts:
            full = self._lengths.speculative[-1]
            is_safe = self.cost <= 1 or self._balance >= self._most_balance / 2
            return full if is_safe and 2 * left > full else 1
        # Copying often starts after a few words, and a long chunk would be slow to show it.
        *short, full = self._lengths.plain
        is_early = (
            self._replays and self._can_pay and (self._has_speculated_last or self._plain_tokens < full)
        )
        most = short[-1] if is_early and len(short) > 1 else full
        # Overrunning costs less than several short chunks. One that never speculated ends as plain text does.
        used = 3 / 4 if self._has_speculated else 1 / 2
        return max(steps for steps in self._lengths.plain if steps <= most and used * steps <= left)

    def speculated(self, steps: float, tokens: float) -> None:
        """After a speculative chunk. One that was sent before a change of mind may change it back."""
        if not self._can_pay:
            return
        gain, self._has_speculated_last, self._has_speculated = tokens - self.cost * steps, True, True
        self._gain, self._steps, self._tokens = self._gain + gain, self._steps + steps, self._tokens + tokens
        self._balance = min(self._balance + gain, self._most_balance)
        self.wants_drafts = self._balance > 0

    def stepped(self, tokens: int, left: int, missed: Missed) -> None:
        """After a plain chunk of so many steps."""
        if not self._can_pay:
            return
        if self._has_speculated_last:
            self._back_off()
        self._plain_tokens += tokens
        if self._replays:
            for counts in (requests := missed()):
                for count in counts:
                    self._promise = max(0, self._promise + (count - self.cost) / len(requests))
                    self._promise = min(self._promise, self._needed_promise + self._most_balance)
        pause = max(self._pause, self._first_pause)
        is_due = self._promise >= self._needed_promise if self._replays else self._plain_tokens >= pause
        self.wants_drafts = is_due and left >= _FEWEST_LEFT

    def _back_off(self) -> None:
        loss = _SWITCH - self._gain
        if loss > 0:
            self._needed_promise = min(2 * self._needed_promise, _MOST_PROMISE)
            self._pause = max(loss / _PROBE_SHARE, min(2 * self._pause, _MOST_PAUSE))
        else:
            self._needed_promise, self._pause = _LEAST_PROMISE, _LEAST_PAUSE
        self._has_speculated_last, self._balance, self._gain = False, _STAKE, 0.0
        self._plain_tokens, self._promise = 0, 0.0
