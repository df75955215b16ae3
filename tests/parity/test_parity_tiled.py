"""Attention over tiles of query rows, on caches that the step has written first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import always_tiled, bits, card, on_warpgroups, plan_of
from support.ragged import draw_rows
from support.tiers import in_cuda, slow
from support.variants import check_variant, decoder_of, each
from tiny_checkpoints import CONFIG

from jax_mpk import runtime
from jax_mpk.models import LayerKind, Span, abstract_model, attend, random_cache, with_random_weights

POOL = 80  # pages


def kinds_in(fn, *args, target):
    return [stage.kind for stage in plan_of(fn, *args, target=target).schedule.stages]


def check(step, target, *all_args):
    """`step(cache, rows, ...)` gives the real rows' results and the cache."""
    ours, theirs = compiled(step, target=target), under_xla(step)
    for seed, args in enumerate(all_args):
        is_narrow = any(leaf.dtype.itemsize == 2 for leaf in jax.tree.leaves(args))
        wide = jax.tree.map(lambda x: x if x.dtype.itemsize == 1 else in_float32(x), args)
        with runtime.options(chaos_seed=seed):
            results = ours(*args)
        assert_correct(results, theirs(*args), theirs(*wide) if is_narrow else None, before=(None, args[0]))
    assert bits(ours(*args)) == bits(results)


@pytest.mark.parametrize(
    "seed", [0, in_cuda(1), *map(slow, range(2, 10)), *(in_cuda(n, is_slow=True) for n in range(10, 50))]
)
def test_random_ragged_rows(seed):
    generator = np.random.default_rng(seed)
    pick = lambda *options: options[generator.integers(len(options))]  # noqa: E731
    rows, requests, heads, group = pick(12, 37, 100), pick(2, 5, 9), pick(1, 2, 3, 8), pick(1, 3, 4, 8)
    size, page_size, pages = pick(32, 64, 80, 128, 256), pick(16, 64), pick(3, 5, 8)
    dtype, stored = pick(
        *[("bfloat16",) * 2] * 2, ("float16",) * 2, ("bfloat16", "float8_e4m3fn"), ("float32",) * 2
    )
    window, cap, has_sinks = pick(None, None, 70), pick(None, 20.0), pick(False, True)

    def step(cache, layout, queries, keys, values, sinks):
        span = Span.ragged(layout.owners, layout.slots, pages * page_size, layout.pages, layout.hidden)
        span = span.seen_by(LayerKind(window=window))
        mixed, cache = attend(
            queries, keys, values, span, cache, size**-0.5, cap, sinks if has_sinks else None
        )
        return jnp.where(layout.owners[:, None, None] < requests, mixed, 0), cache

    def draw(dtype, *shape):
        return generator.normal(0, 1, shape).astype(jnp.dtype(dtype))

    cache = tuple(draw(stored, POOL, heads, page_size, size) for _ in range(2))
    new = [draw(dtype, rows, 1, count, size) for count in (heads * group, heads, heads)]
    arrays = *new, draw("float32", heads * group)
    layouts = [draw_rows(generator, rows, requests, pages, page_size, POOL) for _ in range(2)]
    target = always_tiled(card(workers=pick(1, 3, 7, 20)))
    assert "tiled_attention" in kinds_in(step, cache, layouts[0], *arrays, target=target)
    check(step, target, *((cache, layout, *arrays) for layout in layouts))


@pytest.mark.parametrize("seed", [in_cuda(0), slow(1)])
def test_any_numbers_in_a_layout_touch_the_slots_that_xla_touches(seed):
    def step(cache, layout, queries, new):
        span = Span.ragged(layout.owners, layout.slots, 64, layout.pages, layout.hidden)
        return attend(queries, new, new, span, cache, 0.2)

    def spoilt(array):
        junk = generator.choice([-(2**31), -POOL - 1, -1, 0, 5, 64, POOL, 2**31 - 1], array.shape)
        return np.where(generator.random(array.shape) < 0.3, junk, array).astype(np.int32)

    generator, target = np.random.default_rng(seed), always_tiled(card(workers=5))
    shapes = (POOL, 2, 16, 32), (30, 1, 6, 32), (30, 1, 2, 32)
    pool, queries, new = (generator.normal(size=shape).astype(np.float32) for shape in shapes)
    new[:] = new[0]  # so that it does not matter which of two rows wins a slot
    ours, theirs = compiled(step, target=target), under_xla(step)
    for _ in range(8):
        layout = jax.tree.map(spoilt, draw_rows(generator, 30, 5, 4, 16, POOL))
        args = (pool, pool), layout, queries, new
        assert_correct(ours(*args), theirs(*args), before=(None, args[0]))
    assert "tiled_attention" in kinds_in(step, *args, target=target)


def test_a_users_own_spelling_with_requests_in_any_order():
    def step(cache, owners, slots, queries, new):
        cache = cache.at[:, owners, slots].set(new)
        scores = jnp.einsum("rhd,rsd->rhs", queries, cache[0][owners]) / 8
        scores += jnp.where(jnp.arange(192) > slots[:, None, None], -jnp.inf, 0)
        return jnp.einsum("rhs,rsd->rhd", jax.nn.softmax(scores), cache[1][owners]), cache

    generator, target = np.random.default_rng(0), always_tiled(card(workers=5))
    cache, queries, new = (
        generator.normal(0, 1, s).astype("f") for s in ((2, 4, 192, 64), (24, 2, 64), (2, 24, 64))
    )
    owners, slots = generator.integers(0, 4, 24, "i"), generator.permutation(192)[:24].astype("i")
    assert "tiled_attention" in kinds_in(step, cache, owners, slots, queries, new, target=target)
    check(step, target, *((cache, own, slots, queries, new) for own in (owners, np.sort(owners))))


def test_a_cache_whose_old_rows_are_read_too_is_not_written_first():
    def step(cache, slots, queries, new):
        rows = jnp.arange(len(slots))
        updated = cache.at[rows, slots].set(new)
        scores = jnp.where(jnp.arange(128) <= slots[:, None, None], queries @ updated.mT / 8, -1e30)
        return jax.nn.softmax(scores) @ updated + cache[rows, slots][:, None], updated

    generator, target = np.random.default_rng(0), always_tiled(card(workers=5))
    cache, queries, new = (
        generator.normal(0, 1, s).astype("f") for s in ((12, 128, 32), (12, 4, 32), (12, 32))
    )
    args = cache, generator.integers(0, 128, 12, "i"), queries, new
    assert "attention" in kinds_in(step, *args, target=target)
    check(step, target, args)


@pytest.mark.parametrize(
    ("variant", "dtype", "batch", "tokens"),
    [
        in_cuda("mask=tree,cache=paged", "bfloat16", 2, 16),
        in_cuda("default", "bfloat16", 1, 100, is_slow=True),
        in_cuda("mask=argument", "float32", 3, 5, is_slow=True),
        in_cuda("cache=paged", "float16", 20, 1, is_slow=True),
    ],
)
def test_requests_of_as_many_tokens_each(variant, dtype, batch, tokens):
    target, sizes = always_tiled(card(workers=6)), {"layers": 2, "batch": batch, "tokens": tokens}
    step, args = decoder_of(variant, **sizes).abstract_step()
    assert kinds_in(step, *args, target=target).count("tiled_attention") == 2
    check_variant(variant, dtype, target, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*each("cache"), *each("cache_type"), *each("mask")])
def test_any_other_cache_or_mask_stays_right(variant):
    check_variant(variant, "bfloat16", always_tiled(card(workers=6)), layers=2, batch=5, tokens=3)


@pytest.mark.cuda
@pytest.mark.parametrize(("quantize", "kv_cache_dtype"), [(None, None), slow("int4", "fp8")])
def test_a_model_with_ragged_rows(quantize, kv_cache_dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 2}
    model = with_random_weights(abstract_model(CONFIG, "bfloat16", quantize=quantize, **sizes))
    weights, structure = jax.tree.flatten(model)

    def step(cache, layout, tokens, weights):
        span = Span.ragged(layout.owners, layout.slots, 64, layout.pages, layout.hidden)
        logits, cache = structure.unflatten(weights).forward(tokens, span, cache)
        return jnp.where(layout.owners[:, None, None] < 6, logits, 0), cache

    generator, target = np.random.default_rng(3), always_tiled(on_warpgroups(card(workers=4)))
    cache = jax.tree.map(np.asarray, random_cache(model, 27, 16, kv_cache_dtype=kv_cache_dtype))
    tokens = generator.integers(0, model.vocabulary, (40, 1), "i")
    args = cache, draw_rows(generator, 40, 6, 4, 16, 27), tokens, weights
    assert kinds_in(step, *args, target=target).count("tiled_attention") == 2
    check(step, target, args)
