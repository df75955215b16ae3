"""A KV cache in any order of axes, and with few heads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import card, plan_of
from support.tiers import slow


def step(orders, position, caches, q):
    new = q[:, :, :1], q[:, :, -1:] * 2
    keys, values = (
        jax.lax.dynamic_update_slice_in_dim(
            old, jnp.einsum(f"bksd->{order}", row).astype(old.dtype), position, order.index("s")
        )
        for old, row, order in zip(caches, new, orders, strict=True)
    )
    scores = jnp.einsum(f"bkgd,{orders[0]}->bkgs", q, keys.astype(q.dtype)).astype(jnp.float32) / 32
    shares = jax.nn.softmax(jnp.where(jnp.arange(scores.shape[-1]) <= position, scores, -1e30))
    return jnp.einsum(f"bkgs,{orders[1]}->bkgd", shares.astype(q.dtype), values.astype(q.dtype)), (
        keys,
        values,
    )


def arguments(orders, dtype, **sizes):
    generator = np.random.default_rng(0)
    caches = tuple(
        generator.normal(0, 2, [sizes[a] for a in order]).astype(jnp.dtype(dtype)) for order in orders
    )
    q = generator.normal(size=[sizes[axis] for axis in "bkgd"])
    return caches, q.astype(np.float32 if dtype == "float32" else jnp.bfloat16)


def check(orders, dtype, positions, **sizes):
    fn, (caches, q) = functools.partial(step, orders), arguments(orders, dtype, **sizes)
    ours, xla = compiled(fn, target=card()), under_xla(fn)
    for position in map(np.int32, positions):
        truth = None if dtype == "float32" else xla(position, *in_float32((caches, q)))
        assert_correct(ours(position, caches, q), xla(position, caches, q), truth)
    plan = plan_of(fn, np.int32(0), caches, q)
    assert not plan.tasks.notes
    return next(stage for stage in plan.schedule.stages if stage.kind == "attention")


@pytest.mark.parametrize(
    ("orders", "dtype", "size"),
    [
        (("bkds", "bkds"), "bfloat16", 256),
        (("bkds", "bksd"), "float32", 40),
        slow(("bksd", "kdbs"), "bfloat16", 64),
        slow(("bkds", "bkds"), "bfloat16", 40),
        slow(("bkds", "bkds"), "float32", 128),
        slow(("bkds", "bkds"), "int8", 64),
        (("bsdk", "dskb"), "bfloat16", 64),
        slow(("bsdk", "bsdk"), "float32", 32),
    ],
)
def test_any_order_of_axes_is_attention(orders, dtype, size):
    check(orders, dtype, (0, 77, 1007), b=2, k=3, g=3, d=size, s=1008)


@pytest.mark.parametrize("write", ["appended", slow("in_place")])
def test_an_updated_cache_with_no_softmax_reaches_tensor_cores(write):
    def linear_attention(position, caches, q):
        if write == "appended":
            keys, values = (jnp.concatenate([old, q[:, :, :1]], 2) for old in caches)
        else:
            keys, values = (old.at[:, :, position].set(q[:, :, 0]) for old in caches)
        shares = jax.nn.relu(jnp.einsum("bkgd,bksd->bkgs", q, keys)) / 64
        return jnp.einsum("bkgs,bksd->bkgd", shares, values), (keys, values)

    args = np.int32(77), *arguments(("bksd", "bksd"), "bfloat16", b=2, k=2, g=6, d=64, s=1000)
    ours, xla = compiled(linear_attention, target=card()), under_xla(linear_attention)
    assert_correct(ours(*args), xla(*args), xla(*in_float32(args)))
    assert [stage.kind for stage in plan_of(linear_attention, *args).schedule.stages].count("product") == 2


def test_a_long_cache_of_one_head_is_shared_by_many_workers():
    stage = check(("bksd", "bksd"), "bfloat16", (3, 500, 15_999), b=1, k=1, g=4, d=256, s=16_000)
    assert stage.call.parts >= 32
