"""Turns a model's TokenBans into a mask over the vocabulary, which XLA computes and the kernel reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models.loading.token_bans import TokenBans

from ..served import Served, stop_tokens_of

_ANY, _BEFORE_THE_START = -1, -2


def bans_of(model: Served) -> TokenBans:
    return getattr(model, "token_bans", TokenBans())


def banned_tokens(model: Served, texts: Any, positions: jax.Array, prompt_lengths: Any) -> Any:
    """Which tokens may not follow each text's token at its position: a mask [B or 1, V], or None for no bans.

    The texts may be None unless the bans need them.
    """
    if not (bans := bans_of(model)):
        return None

    def mask_of(tokens: Sequence[int]) -> np.ndarray:
        return np.isin(np.arange(model.vocabulary), tokens)[None]

    banned: Any = mask_of(bans.suppress_tokens)
    lengths = positions + 1
    new = lengths - prompt_lengths
    if bans.begin_suppress_tokens:
        banned = banned | (new == 0)[:, None] & mask_of(bans.begin_suppress_tokens)
    if bans.min_length or bans.min_new_tokens:
        is_early = (lengths < bans.min_length) | (new < bans.min_new_tokens)
        banned = banned | is_early[:, None] & mask_of(stop_tokens_of(model))
    if not bans.needs_text:
        return jnp.asarray(banned)

    def for_row(text: jax.Array, length: jax.Array, prompt_length: jax.Array) -> jax.Array:
        found = [_bad_word_ends(bans.bad_words_ids, text, length)] if bans.bad_words_ids else []
        for size, end in (
            (bans.no_repeat_ngram_size, length),
            (bans.encoder_no_repeat_ngram_size, prompt_length),
        ):
            found += [_ngram_ends(size, text, length, end)] if 0 < size <= len(text) else []
        own = jnp.zeros(model.vocabulary, bool)
        for tokens, is_banned in found:
            own = own.at[jnp.where(is_banned, tokens, len(own))].set(True, mode="drop")
        return own

    return banned | jax.vmap(for_row)(texts, lengths, jnp.broadcast_to(prompt_lengths, lengths.shape))


def _bad_word_ends(words: Sequence[Sequence[int]], text: jax.Array, length: jax.Array) -> tuple[Any, Any]:
    """Each word's last token, and whether the text ends in its others."""
    longest = max(map(len, words))
    table = np.array([[_ANY] * (longest - len(word)) + list(word) for word in words], np.int32)
    slots = length + np.arange(1 - longest, 0, dtype=np.int32)
    end = jnp.where(slots >= 0, text[slots], _BEFORE_THE_START)
    return table[:, -1], ((end == table[:, :-1]) | (table[:, :-1] == _ANY)).all(-1)


def _ngram_ends(size: int, text: jax.Array, length: jax.Array, end: jax.Array) -> tuple[Any, Any]:
    """Each token, and whether it lies before `end` and follows the size - 1 tokens that end the text."""

    def look_back(back: jax.Array, matches: jax.Array) -> jax.Array:
        return matches & (text[slots - back] == text[length - back])

    slots = jnp.arange(len(text), dtype=jnp.int32)
    matches = (slots >= size - 1) & (slots < end)
    return text, jax.lax.fori_loop(1, size, look_back, matches, unroll=min(size, 16))


def without_banned(logits: jax.Array, banned: Any, allowed: Any = None) -> jax.Array:
    """`allowed` is as `masks_for` gives it."""
    if allowed is not None:
        bits = allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
        logits = jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)
    return logits if banned is None else jnp.where(banned, -jnp.inf, logits)
