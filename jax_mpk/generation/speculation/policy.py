"""Decides when a request speculates, and when it takes plain steps. No JAX, and no clock.

Everything is counted in plain steps: a token is worth one, and a speculative step costs `cost`. The decisions
follow from that number and the text alone. They must, since in 16 bits the two kinds of step round
differently, and a switch at another token could change the text.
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
_PROBE_SHARE = 0.04  # of the time, for trying a draft model again
_LEAST_PAUSE, _MOST_PAUSE = 16, 512  # tokens between such tries

# For a text, and the length from which it was written plainly: the tokens that speculative steps would have
# given, as far as can be told.
Replay = Callable[[Sequence[int], int], list[int]]


class ChunkLengths(NamedTuple):
    """The chunks that are compiled, by their number of steps, in rising order from 1."""

    plain: tuple[int, ...]
    speculative: tuple[int, ...] = ()


class SpeculationPolicy:
    """For one request. Unless its prompt says otherwise, it speculates until that has lost its stake.

    With `replay`, it resumes when the plain text shows that draft tokens would have paid. Without, it tries
    again after a pause. Either takes longer each time that speculation has lost.
    """

    def __init__(
        self, cost: float, most_tokens: int, lengths: ChunkLengths, replay: Replay | None = None
    ) -> None:
        self.cost, self._lengths, self._replay = cost, lengths, replay
        self._can_pay = cost < most_tokens
        self._most_balance = max(_MOST_BALANCE, 2 * cost)
        self.wants_drafts = self._has_speculated_last = self._can_pay
        self._has_speculated = False

        self._balance, self._gain = _STAKE, 0.0  # of this stretch of speculation
        self._plain_tokens, self._replayed, self._promise = 0, 0, 0.0  # of this stretch of plain steps
        self._needed_promise, self._pause = _LEAST_PROMISE / 2, 0.0  # the first loss doubles them

    def consider_prompt(self, length: int) -> None:
        """Starts lookup with plain steps if a failed try is dear, and the prompt holds little to copy."""
        if self._replay and self.cost > _DEAR_COST and length < _SHORT_PROMPT:
            self.wants_drafts = self._has_speculated_last = False
            self._replayed, self._needed_promise = length, _LEAST_PROMISE
            self._plain_tokens = self._lengths.plain[-1]  # short chunks would wait for the host too

    def steps(self, left: int) -> int:
        """The length of the next chunk, for a text that lacks so many tokens."""
        if self.wants_drafts:
            full = self._lengths.speculative[-1]
            is_safe = self.cost <= 1 or self._balance >= self._most_balance / 2
            return full if is_safe and 2 * left > full else 1
        # Copying often starts after a few words, and a long chunk would be slow to show it.
        *short, full = self._lengths.plain
        is_early = self._replay and self._can_pay and (self._has_speculated_last or self._plain_tokens < full)
        most = short[-1] if is_early and len(short) > 1 else full
        # Overrunning costs less than several short chunks. One that never speculated ends as plain text does.
        used = 3 / 4 if self._has_speculated else 1 / 2
        return max(steps for steps in self._lengths.plain if steps <= most and used * steps <= left)

    def speculated(self, steps: int, tokens: int) -> None:
        """After a speculative chunk. One that was sent before a change of mind may change it back."""
        gain, self._has_speculated_last = tokens - self.cost * steps, True
        self._gain, self._has_speculated = self._gain + gain, True
        self._balance = min(self._balance + gain, self._most_balance)
        self.wants_drafts = self._balance > 0

    def stepped(self, tokens: int, text: Sequence[int], left: int) -> None:
        """After a plain chunk, whose tokens end the text."""
        if not self._can_pay:
            return
        if self._has_speculated_last:
            self._back_off(len(text) - tokens)
        self._plain_tokens += tokens
        if self._replay is None:
            is_due = self._plain_tokens >= self._pause
        else:
            for count in self._replay(text, self._replayed):
                self._replayed += count
                self._promise = max(0, self._promise + count - self.cost)
                self._promise = min(self._promise, self._needed_promise + self._most_balance)
            is_due = self._promise >= self._needed_promise
        self.wants_drafts = is_due and left >= _FEWEST_LEFT

    def _back_off(self, length: int) -> None:
        loss = _SWITCH - self._gain
        if loss > 0:
            self._needed_promise = min(2 * self._needed_promise, _MOST_PROMISE)
            self._pause = max(loss / _PROBE_SHARE, min(2 * self._pause, _MOST_PAUSE))
        else:
            self._needed_promise, self._pause = _LEAST_PROMISE, _LEAST_PAUSE
        self._has_speculated_last, self._balance, self._gain = False, _STAKE, 0.0
        self._plain_tokens, self._replayed, self._promise = 0, length, 0.0
