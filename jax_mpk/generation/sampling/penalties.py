"""Logit biases, and repetition, presence and frequency penalties, from arrays that stay on the device."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .options import Controls


def counts_of(prompt: Sequence[int], generated: Sequence[int], vocabulary: int) -> np.ndarray:
    """For each token, twice the times that it was generated, plus one if the prompt has it."""
    counts = 2 * np.bincount(np.array(generated, np.int64), minlength=vocabulary).astype(np.int32)
    counts[np.array(prompt)] |= 1
    return counts


def counted(counts: jax.Array, request_slots: jax.Array, chosen: jax.Array) -> jax.Array:
    """Each request slot's counts, with the tokens [B, T] that their rows have chosen, if not negative."""
    return counts.at[request_slots[:, None], chosen].add(2, mode="drop", wrap_negative_indices=False)


def penalise(logits: jax.Array, controls: Controls) -> jax.Array:
    if controls.biases is not None:
        logits = logits.astype(jnp.float32) + controls.biases.at[controls.bias_rows].get(mode="clip")
    if controls.penalties is None or controls.counts is None:
        return logits
    counts = controls.counts.at[controls.request_slots].get(mode="clip")
    wide, times = logits.astype(jnp.float32), counts >> 1
    repetition, presence, frequency = jnp.split(controls.penalties, 3, 1)
    wide = jnp.where(counts > 0, wide * jnp.where(wide < 0, repetition, 1 / repetition), wide)
    return wide - jnp.where(times > 0, presence + frequency * times, 0)
