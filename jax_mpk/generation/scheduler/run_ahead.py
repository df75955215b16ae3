"""When a bound request decodes without masks, in chunks whose tokens the host checks afterwards.

With the same noise, an unmasked choice that the grammar allows is the masked choice too. One that it refuses
is taken back with all that followed, and masked steps go on from there.
"""

from __future__ import annotations

from dataclasses import dataclass

_LEAST_PAUSE, _MOST_PAUSE = 2, 128  # in masked steps. A format's first tokens are the likeliest to be refused
_WORTH_A_REFUSAL = 6  # tokens that were kept


@dataclass
class RunAhead:
    masked_steps: int = _LEAST_PAUSE  # before the next try
    kept: int = 0  # unmasked tokens, since the last that was refused
    _pause: int = _LEAST_PAUSE

    def refuse(self) -> None:
        self._pause = _LEAST_PAUSE if self.kept >= _WORTH_A_REFUSAL else min(2 * self._pause, _MOST_PAUSE)
        self.masked_steps, self.kept = self._pause, 0
