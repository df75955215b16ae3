"""Wide heads, keys in two parts, keys that are the values, and caches that are projected in the step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import card, plan_of, run_program
from support.tiers import slow, slow_but_for

import jax_mpk
from jax_mpk.compiler.pipeline import program_of

ROTARY, HEAD = 32, 48


def written(cache, new, at):
    return jax.vmap(lambda row, entry, slot: row.at[slot].set(entry))(cache, new.astype(cache.dtype), at)


def shares_of(scores, at, dtype):
    visible = jnp.arange(scores.shape[-1]) <= at[:, None, None]
    return jax.nn.softmax(jnp.where(visible, scores.astype(jnp.float32) * 0.06, -1e30)).astype(dtype)


def scores_of(query, keys):
    return jnp.einsum("bhc,bsc->bhs", query, keys.astype(query.dtype))


def mixed(scores, at, values, dtype):
    return jnp.einsum("bhs,bsc->bhc", shares_of(scores, at, dtype), values.astype(dtype))


def apart(q, a, b, small, w, at):
    return mixed(scores_of(q, a), at, b, q.dtype)


def keys_as_values(q, a, b, small, w, at):
    return mixed(scores_of(q, a), at, a, q.dtype)


def values_first_in_the_keys(q, a, b, small, w, at):
    return mixed(scores_of(q, a), at, a[..., :-ROTARY], q.dtype)


def values_last_in_the_keys(q, a, b, small, w, at):
    return mixed(scores_of(q, a), at, a[..., ROTARY:], q.dtype)


def absorbed(q, a, b, small, w, at):
    return mixed(scores_of(q[..., :ROTARY], small) * 2 + scores_of(q, a) * 2, at, a, q.dtype)


def concatenated(q, a, b, small, w, at):
    query = jnp.concatenate([q, q[..., :ROTARY]], -1)
    return mixed(scores_of(query, jnp.concatenate([a, small], -1)), at, b, q.dtype)


def expanded(q, a, b, small, w, at):
    keys, values = jnp.split(jnp.einsum("bsc,chd->bshd", a, w) + w[0], 2, -1)
    keys = jnp.concatenate([keys, jnp.broadcast_to(small[:, :, None], (*keys.shape[:3], ROTARY))], -1)
    scores = jnp.einsum("bhd,bshd->bhs", q[..., : HEAD + ROTARY], keys)
    return jnp.einsum("bhs,bshd->bhd", shares_of(scores, at, q.dtype), values)


def two_readers(q, a, b, small, w, at):
    """As where a later layer attends over an earlier one's cache."""
    return apart(apart(q, a, b, small, w, at) + q, a, b, small, w, at)


def stepped(attend):
    def step(caches, q, new, w, at):
        caches = [written(cache, entry, at) for cache, entry in zip(caches, new, strict=True)]
        return attend(q, *caches, w, at), caches

    return step


def arguments(batch, heads, slots, size, dtype, stored=None):
    random = np.random.default_rng(size)

    def draw(*shape, dtype=dtype, scale=1.5):
        return random.normal(0, scale, shape).astype(jnp.dtype(dtype))

    sizes = size, size, ROTARY
    caches = [draw(batch, slots, n, dtype=stored or dtype) for n in sizes]
    new = [draw(batch, n, dtype=stored or dtype) for n in sizes]
    return caches, draw(batch, heads, size), new, draw(size, heads, 2 * HEAD, scale=size**-0.5)


def positions(batch, slots):
    return [
        ((first + 37 * np.arange(batch)) % slots).astype(np.int32) for first in (0, 21, slots // 2, slots - 1)
    ]


def check(run, step, args, at):
    is_float32 = all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(args))
    wide = None if is_float32 else under_xla(step)(*in_float32(args), at)
    assert_correct(run(*args, at), under_xla(step)(*args, at), wide)


@pytest.mark.parametrize(
    ("attend", "batch", "heads", "slots", "size", "dtype", "stored"),
    [
        (apart, 1, 8, 700, 512, "bfloat16", None),
        (keys_as_values, 3, 3, 150, 288, "float32", None),
        (values_first_in_the_keys, 1, 20, 1000, 544, "bfloat16", None),
        (absorbed, 3, 16, 600, 512, "bfloat16", None),
        (concatenated, 1, 5, 900, 128, "float16", None),
        (expanded, 1, 6, 500, 160, "bfloat16", None),
        (expanded, 3, 4, 100, 96, "float32", None),
        (apart, 1, 4, 333, 320, "bfloat16", "int8"),
        slow(apart, 3, 2, 90, 512, "float32", "bfloat16"),
        slow(values_last_in_the_keys, 1, 4, 300, 352, "bfloat16", None),
        slow(absorbed, 1, 7, 4000, 96, "float32", None),
        slow(absorbed, 2, 128, 500, 512, "bfloat16", None),
        slow(two_readers, 3, 8, 400, 512, "bfloat16", None),
    ],
)
def test_attention_gives_xlas_results(attend, batch, heads, slots, size, dtype, stored):
    step, args = stepped(attend), arguments(batch, heads, slots, size, dtype, stored)
    plan = plan_of(step, *args, positions(batch, slots)[0])
    assert "attention" in [stage.kind for stage in plan.schedule.stages]
    assert not [
        note for note in plan.slow_paths if "plain loads" in note.text or "not attention" in note.text
    ]
    ours = compiled(step, target=card())
    for at in positions(batch, slots):
        check(ours, step, args, at)


@pytest.mark.parametrize("seed", slow_but_for(range(16), [0]))
def test_attention_of_random_sizes(seed):
    random = np.random.default_rng(seed)
    attend = random.choice(
        [apart, keys_as_values, values_first_in_the_keys, absorbed, concatenated, expanded]
    )
    batch, heads, slots = (int(random.integers(1, most)) for most in (4, 20, 700))
    size, dtype = 16 * int(random.integers(3, 33)), random.choice(["float32", "bfloat16"])
    step, args = stepped(attend), arguments(batch, heads, slots, size, dtype)
    ours = compiled(step, target=card(workers=int(random.integers(1, card().workers))))
    for at in positions(batch, slots):
        check(ours, step, args, at)


@pytest.mark.gpu
def test_slices_on_the_path_of_older_cards():
    step, args = stepped(absorbed), arguments(1, 8, 600, 512, "bfloat16")
    program = program_of(plan_of(step, *args, np.zeros(1, np.int32)))
    program = dataclasses.replace(program, source="#define MPK_SM80_PATH\n" + program.source)
    check(
        lambda *args: (lambda y, *caches: (y, list(caches)))(*run_program(program, *args)),
        step,
        args,
        np.int32([555]),
    )


def projected(q, encoded, wk, wv, finish=lambda x: x):
    keys, values = (finish((encoded @ w + w[0]).reshape(len(encoded), *q.shape)) for w in (wk, wv))
    return jnp.einsum("hs,shd->hd", jax.nn.softmax(jnp.einsum("hd,shd->hs", q, keys) * 0.2), values)


def normalised(q, encoded, wk, wv):
    """Nothing can be absorbed past a norm, so the keys and values are stored."""
    return projected(q, encoded, wk, wv, lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)))


def scaled(q, encoded, wk, wv):
    return projected(q, encoded, wk, wv, lambda x: (x * 0.5 + 0.25) / 3)


def grouped_and_squashed(q, encoded, wk, wv):
    return projected(q, encoded, wk, wv, lambda x: jnp.repeat(jnp.tanh(x[:, ::2]), 2, 1))


@pytest.mark.parametrize(
    ("attend", "width", "dtype"),
    [
        (scaled, 96, "float32"),
        (projected, 768, "bfloat16"),
        (normalised, 256, "bfloat16"),
        (grouped_and_squashed, 128, "float32"),
    ],
)
def test_keys_and_values_that_are_projected_in_the_step(attend, width, dtype):
    random = np.random.default_rng(0)
    scales = {(width // 16, 16): 1, (150, width): 1, (2, width, width): width**-0.5}
    q, encoded, w = (
        random.normal(0, scale, shape).astype(jnp.dtype(dtype)) for shape, scale in scales.items()
    )
    args = q, encoded, *w
    assert width > 640 or "attention" in [stage.kind for stage in plan_of(attend, *args).schedule.stages]
    wide = None if dtype == "float32" else under_xla(attend)(*in_float32(args))
    assert_correct(compiled(attend, target=card())(*args), under_xla(attend)(*args), wide)


@pytest.mark.host
def test_projected_rows_are_never_computed_unless_something_else_reads_them():
    def largest(fn):
        shapes = (20, 64), (1500, 1280), (1280, 1280), (1280, 1280)
        plan = plan_of(fn, *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
        return max(mailbox.size for mailbox in plan.tasks.mailboxes)

    assert max(largest(projected), largest(scaled)) < 100_000
    assert largest(lambda q, x, wk, wv: (projected(q, x, wk, wv), (x @ wv).max())) >= 1500 * 1280


@pytest.mark.host
@pytest.mark.parametrize("attend", [keys_as_values, values_first_in_the_keys, absorbed, expanded])
def test_a_latent_cache_is_read_once(attend):
    caches, q, new, w = jax.eval_shape(lambda: arguments(1, 16, 1, 512, "bfloat16"))
    caches = [jax.ShapeDtypeStruct((1, 32768, cache.shape[-1]), cache.dtype) for cache in caches]
    report = jax_mpk.explain(stepped(attend), caches, q, new, w, np.zeros(1, np.int32), target="h100")
    assert report.bytes_read < 1.1 * 32768 * (512 + ROTARY) * 2 and not report.slow_paths
