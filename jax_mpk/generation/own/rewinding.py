"""Finds out, by trying it, whether a step's cache can take back the draft tokens that were wrong.

It can if each token is stored in the slot of its position, and later slots are never read. Integers that
count the tokens are cursors, which are set back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jax_mpk.models import Span
from jax_mpk.models.caches import State

from .contract import FlatStep
from .model import StepModel

_TOKENS = 4
_cursors: WeakKeyDictionary[FlatStep, dict[int, tuple[int, ...]]] = WeakKeyDictionary()  # by context


def rewinding(model: StepModel, place: Callable[[list[Any]], list[Any]]) -> StepModel:
    """The same model, which may be fed from any earlier position. Raises ValueError if it cannot be."""
    known = _cursors.setdefault(model.static.step, {})
    if not model.static.chunks or model.context < 4 * _TOKENS:
        raise _refusal(
            "it takes one token at a time" if not model.static.chunks else "its context is too short"
        )
    if model.context not in known:
        known[model.context] = _tried(StepModel.tree_unflatten(model.static, place(jax.tree.leaves(model))))
    return StepModel.tree_unflatten(
        model.static._replace(cursors=known[model.context]), jax.tree.leaves(model)
    )


def _tried(model: StepModel) -> tuple[int, ...]:
    leaves, draw = model.static.step.cache, np.random.default_rng(0)
    first, junk, second = draw.integers(model.vocabulary, size=(3, 1, _TOKENS), dtype=np.int32)
    run = jax.jit(lambda model, cache, tokens, at: model.forward(tokens, Span.causal(at, _TOKENS, 1), cache))
    empty, cursors = [np.asarray(leaf.empty())[None] for leaf in leaves], list[int]()

    def feed(cache: list[Any], tokens: np.ndarray, position: int) -> tuple[np.ndarray, list[Any]]:
        cache = [empty[at] + position if at in cursors else held for at, held in enumerate(cache)]
        logits, (state,) = run(model, [State(cache)], tokens, np.array([position], np.int32))
        return np.asarray(logits, np.float32), jax.device_get(state.inputs)

    _, begun = feed(empty, first, 0)
    cursors += [
        at for at, held in enumerate(begun) if held.dtype.kind in "iu" and (held == empty[at] + _TOKENS).all()
    ]
    _, far = feed(empty, first, last := model.context - _TOKENS)
    for at, leaf in enumerate(leaves):
        if at not in cursors and not _written_axes(empty[at], begun[at], 0) & _written_axes(
            empty[at], far[at], last
        ):
            raise _refusal(f"cache{leaf.path} does not keep each token in a slot of its own")
    clean, spoilt = (feed(cache, second, 1)[0] for cache in (begun, feed(begun, junk, _TOKENS)[1]))
    if not np.allclose(clean, spoilt, rtol=1e-6, atol=1e-6):
        raise _refusal("it reads slots that lie beyond its positions")
    return tuple(cursors)


def _written_axes(before: np.ndarray, after: np.ndarray, position: int) -> set[int]:
    """Those along which nothing has changed but the tokens' own slots."""
    is_changed, axes = before != after, set()
    for axis in range(before.ndim):
        places = np.flatnonzero(is_changed.any(tuple({*range(before.ndim)} - {axis})))
        axes |= {axis} if ((places >= position) & (places < position + _TOKENS)).all() else set()
    return axes


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"This step cannot speculate, since a wrong draft token could not be taken back: {reason}."
    )
