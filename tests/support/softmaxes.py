"""Attention with its mask in each place, and seeded data that is hostile to it."""

import jax
import jax.numpy as jnp
import numpy as np

ROWS, SLOTS, SIZE = 6, 700, 32
SPELLINGS = {}


def spelling(fn):
    """`fn(scores, mask, mix)` gives the output, where `mix(weights)` sums the values."""
    SPELLINGS[fn.__name__] = fn
    return fn


def total(x, **options):
    return x.sum(-1, keepdims=True, **options)


def top(x, **options):
    return x.max(-1, keepdims=True, **options)


@spelling
def filled(scores, mask, mix):
    return mix(jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min)))


@spelling
def biased(scores, mask, mix):
    return mix(jax.nn.softmax(scores + jnp.where(mask, 0, -1e9).astype(scores.dtype)))


@spelling
def by_where(scores, mask, mix):
    return mix(jax.nn.softmax(scores, where=mask))


@spelling
def selected_after_exp(scores, mask, mix):
    shares = jnp.where(mask, jnp.exp(scores - top(scores, where=mask, initial=-1e30)), 0)
    return mix(shares) / total(shares)


@spelling
def multiplied_after_exp(scores, mask, mix):
    scores = jnp.where(mask, scores, -1e30)
    shares = jnp.exp(scores - top(scores)) * mask
    return mix(shares) / jnp.maximum(total(shares), 1e-20)


@spelling
def under_a_maximum_of_all_slots(scores, mask, mix):
    shares = jnp.where(~mask, 0, jnp.exp(scores - top(scores)))
    return mix(jnp.where(total(shares) > 1e-25, shares / total(shares), 0))


@spelling
def zeroed_after_the_softmax(scores, mask, mix):
    return mix(jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)), 0))


@spelling
def with_a_safe_maximum(scores, mask, mix):
    scores = jnp.where(mask, scores, -jnp.inf)
    shares = jnp.exp(scores - jnp.where(jnp.isfinite(top(scores)), top(scores), 0))
    return mix(shares) / jnp.where(total(shares) == 0, 1, total(shares))


@spelling
def with_no_maximum(scores, mask, mix):
    shares = jnp.where(mask, jnp.exp(scores), 0)
    return mix(shares / (total(shares) + 1e-30))


@spelling
def by_logsumexp(scores, mask, mix):
    scores = jnp.where(mask, scores, -1e30).astype(jnp.float32)
    return mix(jnp.exp(scores - (top(scores) + jnp.log(total(jnp.exp(scores - top(scores)))))))


@spelling
def with_a_sink(scores, mask, mix):
    scores = jnp.concatenate([jnp.where(mask, scores, -jnp.inf), jnp.ones((ROWS, 1), scores.dtype)], -1)
    return mix(jax.nn.softmax(scores)[:, :-1])


@spelling
def shifted_twice(scores, mask, mix):
    scores = jnp.where(mask, scores, -jnp.inf)
    return mix(jax.nn.softmax((scores - top(scores)).astype(jnp.float32)))


@spelling
def shifted_twice_with_a_sink(scores, mask, mix):
    scores = jnp.concatenate([jnp.where(mask, scores, -1e9), jnp.ones((ROWS, 1), scores.dtype)], -1)
    return mix(jax.nn.softmax(scores - jax.lax.stop_gradient(top(scores)))[:, :-1])


@spelling
def with_a_new_token_and_a_sink(scores, mask, mix):
    for extra in (2, 1):
        scores = jnp.concatenate([scores, jnp.full((ROWS, 1), extra, scores.dtype)], -1)
        scores = jnp.where(jnp.pad(mask, ((0, 0), (0, 3 - extra)), constant_values=True), scores, -jnp.inf)
    return mix(jax.nn.softmax(scores)[:, :-2])


@spelling
def clipped_below_the_fill(scores, mask, mix):
    clipped = jnp.maximum(scores + jnp.where(jnp.arange(SLOTS) < 150, -1e30, 0).astype(scores.dtype), -1e30)
    return mix(jax.nn.softmax(jnp.where(mask, clipped, -1e9)))


# On a CPU, XLA's maximum keeps or drops a NaN by where it lies, so these have no reference for such keys.
UNMASKED_MAXIMA = {"under_a_maximum_of_all_slots", "with_a_maximum_that_is_lowered"}
# Attention may not take these. They must still be right.
DECLINED = {"with_a_maximum_that_is_lowered", "with_its_scores_read_again", "shifted_by_another_top"}


@spelling
def with_a_maximum_that_is_lowered(scores, mask, mix):
    shares = jnp.where(mask, jnp.exp(scores - jnp.minimum(top(scores), 45)), 0)
    return mix(shares / (total(shares) + 1e-30))


@spelling
def with_its_scores_read_again(scores, mask, mix):
    scores = jnp.where(mask, scores, -1e30)
    return mix(jax.nn.softmax(scores)) * (scores == top(scores)).any(-1, keepdims=True)


@spelling
def shifted_by_another_top(scores, mask, mix):
    scores = jnp.where(mask, scores, -1e30)
    return mix(jax.nn.softmax(scores - top(jnp.clip(scores, -128, -64))))


def attention(name):
    def attend(query, keys, values, mask):
        return SPELLINGS[name](query @ keys.T, mask, lambda shares: shares.astype(values.dtype) @ values)

    return attend


def hostile_arguments(seed, dtype):
    """The arguments, and whether a masked slot holds a NaN.

    A logit is a few halves times a power of two. Every type holds that, so no order of summing shows.
    """
    generator = np.random.default_rng(seed)
    query = np.zeros((ROWS, SIZE))
    for row in query:
        row[generator.choice(np.arange(1, SIZE), 4, replace=False)] = generator.choice([-1, 1], 4)
    query[:, 0] = 1
    keys, values = generator.integers(-2, 3, (SLOTS, SIZE)) / 2, generator.normal(size=(SLOTS, SIZE))

    slot, longest = np.arange(SLOTS), generator.choice([1, 40, 300, SLOTS])
    ends = generator.integers(1, longest + 1, (ROWS, 1)) * (generator.random((ROWS, 1)) > 0.2)
    mask = (slot < ends) & (slot >= ends - generator.choice([20, SLOTS, SLOTS]))
    mask &= generator.random(mask.shape) >= generator.choice([0, 0, 0.5, 0.5, 0, 1.0])
    unseen = ~mask.any(0)

    keys[:, 0] = generator.choice([0, 0, 60, -60, -100])
    stale = seed % 5
    if stale == 1:
        keys[unseen] = 0
    elif stale == 2:
        keys[unseen & (generator.random(SLOTS) < 0.1), 0] = 100
    elif stale == 3:
        keys[unseen] = np.nan
    elif stale == 4:
        values[unseen & (slot > SLOTS // 2)] = np.nan
    query *= generator.choice([1, 1, 1, 2**6, 2**12])
    return [array.astype(dtype) for array in (query, keys, values)] + [mask], stale >= 3
