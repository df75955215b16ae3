"""Rotary position embeddings, and the ways that checkpoints stretch them over longer contexts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import CheckpointError
from ..settings import Settings
from .rope_settings import read_rope


@dataclass(frozen=True)
class DynamicScaling:
    """Dynamic NTK scaling: the base grows with the sequence, once that is longer than in training."""

    factor: float
    trained: int

    def frequencies(self, usual: np.ndarray, lengths: jax.Array) -> jax.Array:
        """The highest stays as it is, and the lowest is divided by the whole stretch."""
        beyond = jnp.maximum(lengths - self.trained, 0).astype(jnp.float32)
        stretch = 1 + beyond * (self.factor / self.trained)
        return usual * stretch ** np.linspace(0, -1, len(usual), dtype=np.float32)


@dataclass(frozen=True)
class LongScaling:
    """LongRoPE: other frequencies take over, once the sequence is longer than in training."""

    long: tuple[float, ...] = field(repr=False)
    trained: int

    def frequencies(self, usual: np.ndarray, lengths: jax.Array) -> jax.Array:
        return jnp.where(lengths > self.trained, np.array(self.long, np.float32), usual)


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians a position, for each pair of a head's features
    gain: float = 1.0
    dynamic: DynamicScaling | LongScaling | None = None

    def __repr__(self) -> str:
        return f"Rotary({len(self.frequencies)} frequencies, gain={self.gain}, dynamic={self.dynamic})"

    def cos_sin(self, positions: jax.Array, lengths: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """For positions [B, T], two float32 arrays [B, T, 1, D/2] that broadcast over heads.

        lengths [B] or [B, T] are those of the prompts in prefill. Any later token ends its own sequence.
        """
        frequencies: Any = np.array(self.frequencies, np.float32)
        if self.dynamic is not None:
            ends = positions + 1
            if lengths is not None:
                ends = jnp.maximum(ends, lengths.reshape(len(positions), -1))
            frequencies = self.dynamic.frequencies(frequencies, ends[:, :, None, None])
        angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns each pair (i, i + P) of x's last axis by one of P angles. Later features stay as they are."""
    pairs = cos.shape[-1]
    cuts = [pairs] if 2 * pairs == x.shape[-1] else [pairs, 2 * pairs]
    first, second, *rest = jnp.split(x.astype(jnp.float32), cuts, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], -1).astype(
        x.dtype
    )


def read_rotary(
    settings: Settings, head_size: int, layer_type: str = "full_attention", partial: bool = False
) -> Rotary:
    """partial says that the architecture obeys partial_rotary_factor, and turns only that part of a head."""
    rope = read_rope(settings, layer_type)
    kind = rope.values["rope_type"]
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise CheckpointError(f"The rope type {kind!r} is not supported, only {', '.join(_SCALINGS)}.")
    if head_size % 2:
        settings.over(head_dim=head_size).refuse("head_dim", "even")
    turned, part = head_size, rope.number("partial_rotary_factor", 1)
    if kind != "proportional" and part != 1:
        if not partial:
            rope.refuse("partial_rotary_factor", "1, since this architecture rotates whole heads")
        turned = int(head_size * part)
    if part > 1 or turned % 2 or not turned:
        rope.refuse("partial_rotary_factor", f"at most 1, and give an even part of a head of {head_size}")
    # Rounded to float32 where transformers rounds, since position 4,096 magnifies an ulp to 1e-4.
    exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
    periods = (rope.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, gain = _SCALINGS[kind](rope, 1 / periods)
    dynamic: DynamicScaling | LongScaling | None = None
    if kind == "dynamic":
        dynamic = DynamicScaling(rope.number("factor"), rope.integer("original_max_position_embeddings"))
    if kind == "longrope":
        long = 1 / (periods * np.array(rope.numbers("long_factor", len(periods)), np.float32))
        dynamic = LongScaling(tuple(long.tolist()), rope.integer("original_max_position_embeddings"))
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), gain, dynamic)


def _slow_down(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> np.ndarray:
    """Divides frequencies by factor where kept is 0 or less, not at all where it is 1 or more."""
    kept = np.clip(kept, 0, 1)
    return frequencies * kept + frequencies / factor * (1 - kept)


def _llama3(rope: Settings, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", "above low_freq_factor")
    turns = frequencies * (rope.integer("original_max_position_embeddings") / math.tau)
    return _slow_down(frequencies, rope.number("factor"), (turns - low) / (high - low)), 1.0


def _yarn(rope: Settings, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    pairs, factor = len(frequencies), rope.number("factor")
    trained = rope.integer("original_max_position_embeddings")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * math.tau), rope.number("rope_theta"))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.over(truncate=True).flag("truncate"):  # a null is false
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - first) / ((last - first) or 1e-3)
    usual = gain(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        usual = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return _slow_down(frequencies, factor, kept), rope.number("attention_factor", usual)


def _longrope(rope: Settings, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    """The frequencies for a short sequence."""
    trained = rope.integer("original_max_position_embeddings", least=2)
    usual = math.sqrt(1 + math.log(max(rope.number("factor", 1), 1), trained))
    factors = np.array(rope.numbers("short_factor", len(frequencies)))
    return frequencies / factors, rope.number("attention_factor", usual)


def _proportional(rope: Settings, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    """Pairs lie half a head apart, as usual, but only those of the highest frequencies turn."""
    turns = np.arange(len(frequencies)) < int(len(frequencies) * rope.number("partial_rotary_factor"))
    return frequencies * turns / rope.number("factor", 1), 1.0


_SCALINGS: dict[str, Callable[[Settings, np.ndarray], tuple[np.ndarray, float]]] = {
    "default": lambda rope, frequencies: (frequencies, 1.0),
    "linear": lambda rope, frequencies: (frequencies / rope.number("factor"), 1.0),
    "dynamic": lambda rope, frequencies: (frequencies, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
