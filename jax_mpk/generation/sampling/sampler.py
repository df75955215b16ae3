"""Chooses the next token with pointwise work, reductions and histograms, all within the kernel.

Top-k and top-p each keep the logits at or above some threshold. It is found byte by byte in the logits' own
bits, which takes a batch a fraction of the time that sorting them would.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .options import Controls
from .penalties import penalise

NO_TOKEN = -1  # chosen when the logits have no finite maximum
_BINS = 256  # the values of a byte
_PIECE = 4096


def choose(logits: jax.Array, controls: Controls, counter: ArrayLike) -> jax.Array:
    """A token for each row of logits [B, V]. Each value of a row's counter gives independent draws."""
    best = jax.lax.argmax(scores_of(logits, controls, counter), 1, jnp.int32)
    peak = penalise(logits, controls).max(-1)
    return jnp.where(jnp.abs(peak.astype(jnp.float32)) < jnp.inf, best, NO_TOKEN)


def scores_of(
    logits: jax.Array,
    controls: Controls,
    counter: ArrayLike,
    ids: jax.Array | None = None,
    vocabulary: int = 0,
) -> jax.Array:
    """What choose takes the highest of. The logits may be for only some ids of a vocabulary."""
    penalised = penalise(logits, controls)
    if controls.key is None:
        return penalised

    def noise(key: jax.Array, counter: jax.Array) -> jax.Array:
        folded = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), counter)
        drawn = jax.random.gumbel(folded, (vocabulary or logits.shape[1],), jnp.float32)
        return drawn if ids is None else jnp.take(drawn, ids, mode="clip")

    scaled = _scale(penalised, controls)
    scores = scaled + jax.vmap(noise)(controls.key, jnp.broadcast_to(counter, len(controls.key)))
    return _narrowed(scores, scaled, penalised, logits.dtype, controls)


def processed(logits: jax.Array, controls: Controls) -> jax.Array:
    """The logits of the distribution that choose draws from. A greedy row keeps a temperature of 1."""
    penalised = penalise(logits, controls)
    if controls.key is None:
        return penalised
    return _narrowed(scaled := _scale(penalised, controls), scaled, penalised, logits.dtype, controls)


def _narrowed(
    scores: jax.Array, scaled: jax.Array, penalised: jax.Array, dtype: Any, controls: Controls
) -> jax.Array:
    if any(control is not None for control in (controls.top_k, controls.top_p, controls.log_min_p)):
        scores = jnp.where(_kept(penalised.astype(dtype), scaled, controls), scores, -jnp.inf)
    return jnp.where(controls.inverse_temperature == 0, penalised, scores)


def candidates(logits: jax.Array, controls: Controls) -> jax.Array:
    """Which tokens choose could pick, without penalties. Tokens that tie with the last one kept are kept."""
    if controls.key is None:
        return logits == logits.max(-1, keepdims=True)
    return _kept(logits, _scale(logits, controls), controls)


def _scale(logits: jax.Array, controls: Controls) -> jax.Array:
    peak = logits.max(-1, keepdims=True).astype(jnp.float32)
    return (logits.astype(jnp.float32) - peak) * controls.inverse_temperature


def _kept(logits: jax.Array, scaled: jax.Array, controls: Controls) -> jax.Array:
    ranks, bits = _sortable(logits), 8 * logits.dtype.itemsize
    kept = jnp.ones(logits.shape, bool)
    if controls.top_k is not None:
        kept = ranks >= _threshold(ranks, bits, jnp.int32(1), controls.top_k, relative=False)
    if controls.top_p is not None:
        mass = jnp.where(kept, jnp.exp(scaled), 0)
        kept &= ranks >= _threshold(ranks, bits, mass, controls.top_p, relative=True)
    return kept if controls.log_min_p is None else kept & (scaled >= controls.log_min_p)


def _sortable(logits: jax.Array) -> jax.Array:
    """Unsigned integers in the same order as the floats."""
    bits = 8 * logits.dtype.itemsize
    raw = jax.lax.bitcast_convert_type(logits, f"uint{bits}").astype(jnp.uint32)
    sign = np.uint32(1 << (bits - 1))
    return jnp.where(raw > sign, raw ^ np.uint32((1 << bits) - 1), raw | sign)  # -0 ties with +0


def _threshold(ranks: jax.Array, bits: int, weights: jax.Array, goal: ArrayLike, relative: bool) -> jax.Array:
    """The highest rank [B, 1] at or above which the weights reach goal, or that share of their total."""
    found, above = jnp.zeros((len(ranks), 1), jnp.uint32), jnp.zeros((), weights.dtype)
    bins = jnp.arange(_BINS, dtype=jnp.uint32)
    for shift in reversed(range(0, bits, 8)):
        # A rank whose higher bytes are not those found falls outside the bins.
        totals = _histogram(jnp.minimum((ranks >> shift) - (found >> shift), _BINS), weights)
        if relative:
            goal, relative = goal * totals.sum(-1, keepdims=True), False
        byte = jnp.zeros_like(found)
        for stride in (16, 1):
            trials = byte + stride * bins[:16]
            reached = above + jnp.where(bins >= trials[..., None], totals[:, None], 0).sum(-1)
            byte = jnp.where(reached >= goal, trials, byte).max(-1, keepdims=True)
        found += byte << shift
        above += jnp.where(bins > byte, totals, 0).sum(-1, keepdims=True)
    return found


def _histogram(digits: jax.Array, weights: jax.Array) -> jax.Array:
    """The weights [B, V] summed by digit. A row is summed in pieces, so that fewer terms meet at once."""
    rows, size = digits.shape
    piece = min(size, _PIECE)

    def in_pieces(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, -size % piece))).reshape(rows, -1, piece)

    by_digit = jax.vmap(jax.vmap(partial(jax.ops.segment_sum, num_segments=_BINS)))
    return by_digit(
        in_pieces(jnp.broadcast_to(weights, digits.shape)), in_pieces(digits.astype(jnp.int32))
    ).sum(1)
