"""What an engine has done, and what that comes to for one call."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace


@dataclass(frozen=True)
class Statistics:
    """What one call cost, for the whole batch. For an engine's request: all that ran while it did."""

    engine: str
    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float
    steps: int  # whole chunks are run, so this may exceed the tokens kept
    tokens: int  # that those steps gave
    speculated: bool
    tokens_per_step: float  # for each row: 1 without speculation
    batch: int
    bytes_per_step: int
    reused_tokens: int  # how much of the prompt was a prefix-cache hit
    guessing_steps: int = 0  # those of the steps that verified draft tokens; the others were plain
    guess_cost: float | None = None  # what one of them was taken to cost, in plain steps

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.decode_seconds if self.tokens else 0.0

    @property
    def gigabytes_per_second(self) -> float:
        return self.steps * self.bytes_per_step / self.decode_seconds / 1e9 if self.steps else 0.0


@dataclass
class Totals:
    """Running sums over an engine's life."""

    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    prefill_tokens: int = 0
    steps: int = 0
    row_steps: int = 0  # each row's steps that gave a token
    tokens: int = 0
    bytes_read: int = 0  # by those steps
    guessing_steps: int = 0

    def copy(self) -> Totals:
        return replace(self)

    def since(self, earlier: Totals) -> Totals:
        return Totals(*(getattr(self, each.name) - getattr(earlier, each.name) for each in fields(self)))

    def statistics(
        self, engine: str, speculated: bool, reused_tokens: int, guess_cost: float | None
    ) -> Statistics:
        steps = max(self.steps, 1)
        return Statistics(
            engine=engine,
            compile_seconds=self.compile_seconds,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=self.decode_seconds,
            steps=self.steps,
            tokens=self.tokens,
            speculated=speculated,
            tokens_per_step=self.tokens / max(self.row_steps, 1),
            batch=max(1, -(-self.row_steps // steps)),
            bytes_per_step=self.bytes_read // steps,
            reused_tokens=reused_tokens,
            guessing_steps=self.guessing_steps,
            guess_cost=guess_cost,
        )
