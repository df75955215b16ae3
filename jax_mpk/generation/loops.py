"""The two ways to run a chunk of steps. Each keeps the list of caches that it was given up to date."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_mpk.models import Cache, Decoder
from jax_mpk.models.caches import capacity_of

from .sampling import Controls
from .speculation import Progress, compile_speculation
from .step import Layout, bytes_per_step, compile_loop


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


class PlainLoop:
    """One token a step, for each row."""

    def __init__(
        self,
        model: Decoder,
        engine: str,
        caches: list[Cache],
        prompts: Sequence[Sequence[int]],
        controls: Controls,
    ) -> None:
        self._model, self._weights, self._caches, self._controls = (
            model,
            jax.tree.leaves(model),
            caches,
            controls,
        )
        self._tokens: Any = np.array([prompt[-1] for prompt in prompts], np.int32)
        self._positions: Any = np.array([len(prompt) - 1 for prompt in prompts], np.int32)
        # Enough steps to hide a dispatch, and few enough that text flows and little is run past a stop token.
        self._run = compile_loop(model, engine, 4 if _on_cpu() else 16, *self._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        return self._caches[0], self._tokens, self._positions, self._controls, Layout()

    def advance(self) -> jax.Array:
        """Starts a chunk, and gives its tokens [steps, B]."""
        (self._caches[0], self._tokens, self._positions), chosen = self._run(
            self._weights, *self._arguments()
        )
        return chosen

    def trusted_slots(self) -> int:
        return (
            capacity_of(self._caches[0][0]) - 1
        )  # steps past the end of the cache all land in its last slot

    def bytes_per_step(self, position: float) -> int:
        return bytes_per_step(self._model, len(self._tokens), position)


class SpeculativeLoop:
    """A tree of tokens a step, for one row. The second model, if there is one, is the draft."""

    def __init__(
        self,
        models: list[Decoder],
        engine: str,
        caches: list[Cache],
        prompt: Sequence[int],
        controls: Controls,
        size: int,
        limit: int,
    ) -> None:
        self._models, self._caches, self._controls, self._size = models, caches, controls, size
        self._weights = [jax.tree.leaves(model) for model in models]
        capacity = capacity_of(caches[0][0])
        text = np.pad(np.array(prompt, np.int32), (0, capacity - len(prompt)))
        self._progress = Progress(text, *np.array([len(prompt), len(prompt) - 1, limit], np.int32))
        # Shorter than a plain chunk, since each step may give several tokens.
        self._run = compile_speculation(models, engine, 2 if _on_cpu() else 4, size, capacity, controls)

    def advance(self) -> jax.Array:
        """Starts a chunk, and gives its tokens [steps, size]."""
        (self._caches[:], self._progress), new = self._run(
            self._weights, self._caches, self._progress, self._controls
        )
        return new

    def trusted_slots(self) -> int:
        lag = len(self._models)  # a draft's cache may lack the last two tokens
        return max(0, min(int(self._progress.cached), int(self._progress.length) - lag))

    def bytes_per_step(self, position: float) -> int:
        drafting = sum(self._size // 2 * bytes_per_step(draft, 1, position, 2) for draft in self._models[1:])
        return bytes_per_step(self._models[0], 1, position, self._size) + drafting
