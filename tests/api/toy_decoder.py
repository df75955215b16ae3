"""A small decode step, and the checks that the API's tests share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

WIDTH, SLOTS = 32, 24


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / shape[-1] ** 0.5, jnp.float32)


def weights():
    return {"in": normal(0, WIDTH, WIDTH), "out": normal(1, WIDTH, WIDTH)}


def arguments():
    return weights(), normal(2, SLOTS, WIDTH), normal(3, WIDTH), jnp.int32(5)


def step(weights, cache, x, position):
    query = jnp.tanh(x @ weights["in"])
    cache = jax.lax.dynamic_update_slice(cache, query[None], (position, 0))
    scores = jnp.where(jnp.arange(len(cache)) <= position, cache @ query, -1e30)
    return jax.nn.softmax(scores) @ cache @ weights["out"], cache


def kernels(fn, *args):
    """The jaxprs of the kernels in `fn`."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "megakernel":
                yield eqn.params["jaxpr"]
            else:
                for callee in jaxprs_in_params(eqn.params):
                    yield from walk(callee)

    return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


def assert_close(ours, expected):
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert np.linalg.norm(got - wanted) <= 1e-4 * np.linalg.norm(wanted)
