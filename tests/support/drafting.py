"""Drives a draft through a text, round by round, in a paged KV cache."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Span

PAGES, PAGE_SIZE, CAPACITY = np.int32([[3, 0, 2]]), 8, 24
TEXT = np.random.default_rng(0).integers(0, 256, (1, 22), np.int32)
ANCHORS = (5, 6, 9, 13)  # a prompt, and then rounds that keep 1, 3 and 4 tokens


def span_at(first, count):
    return Span.causal(jnp.int32([first]), count, CAPACITY, PAGES)


@jax.jit
def layer_outputs(target, tokens=TEXT):
    heard = {}
    span = span_at(0, tokens.shape[1])._replace(listener=heard.__setitem__)
    target.forward(tokens, span, target.empty_cache(4, PAGE_SIZE, rows=1))
    return heard


def features_of(draft, target):
    outputs = layer_outputs(target)
    return draft.fuse(target, [outputs[tap] for tap in draft.taps])


@jax.jit
def block_rounds(draft, target):
    """For each anchor, the logits [depth, V] and any confidence [depth], were the text's tokens drafted."""
    features, cache, first, rounds = features_of(draft, target), draft.empty_cache(4, PAGE_SIZE), 0, []
    for anchor in ANCHORS:
        kept = features[:, first:anchor], TEXT[:, first + 1 : anchor + 1]
        cache = draft.store(target, *kept, span_at(first, anchor - first), cache)
        hidden, cache = draft(target, TEXT[:, anchor], jnp.int32([anchor]), cache, PAGES)
        previous, first = TEXT[0, anchor : anchor + draft.depth], anchor
        logits, bias = draft.logits(target, hidden[0]), draft.transition(previous)
        rounds.append((logits if bias is None else logits + bias, draft.confidence(hidden[0], previous)))
    return rounds


@jax.jit
def chain_rounds(draft, target):
    """For each anchor, the logits [3, V] of three steps that are fed the text's tokens."""
    features, cache, first, rounds = features_of(draft, target), draft.empty_cache(4, PAGE_SIZE), 0, []
    for anchor in ANCHORS:
        if count := anchor - 1 - first:
            kept = features[:, first : anchor - 1], TEXT[:, first + 1 : anchor]
            cache = draft.store(target, *kept, span_at(first, count), cache)
        own, steps, first = features[:, anchor - 1 : anchor], [], anchor
        for slot in range(anchor - 1, anchor + 2):
            own, hidden, cache = draft(target, own, TEXT[:, slot + 1, None], span_at(slot, 1), cache)
            steps.append(draft.logits(target, hidden)[0, 0])
        rounds.append(jnp.stack(steps))
    return rounds
