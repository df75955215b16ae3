"""A decoder in plain JAX, with scanned layers, and a whole decode loop in one dispatch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_mpk

LAYERS, VOCABULARY, HEADS, HEAD_SIZE, CONTEXT = 2, 200, 4, 16, 32
WIDTH = HEADS * HEAD_SIZE


def normalise(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x) + 1e-6)


def decode_step(params: Any, cache: Any, token: jax.Array, position: jax.Array) -> tuple[jax.Array, Any]:
    def layer(x: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        weights, (keys, values) = inputs
        query, key, value = (normalise(x) @ weights["qkv"]).reshape(3, HEADS, HEAD_SIZE)
        keys, values = keys.at[position].set(key), values.at[position].set(value)
        scores = jnp.einsum("hd,shd->hs", query, keys) / HEAD_SIZE**0.5
        attention = jax.nn.softmax(jnp.where(jnp.arange(CONTEXT) <= position, scores, -1e30))
        x = x + jnp.einsum("hs,shd->hd", attention, values).reshape(WIDTH) @ weights["out"]
        return x + jax.nn.silu(normalise(x) @ weights["up"]) @ weights["down"], (keys, values)

    x, cache = jax.lax.scan(layer, params["embed"][token], (params["layers"], cache))
    return jnp.argmax(params["embed"] @ normalise(x)), cache


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(step: Callable[..., Any], params: Any, cache: Any) -> tuple[jax.Array, Any]:
    def advance(state: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        token, cache = step(params, state[1], state[0], position)
        return (token, cache), token

    (_, cache), tokens = jax.lax.scan(advance, (jnp.int32(0), cache), jnp.arange(12))
    return tokens, cache


def random_matrix(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape) / shape[-2] ** 0.5


def empty_cache() -> tuple[jax.Array, ...]:
    return tuple(jnp.zeros((LAYERS, CONTEXT, HEADS, HEAD_SIZE)) for _ in range(2))


jax.config.update("jax_default_matmul_precision", "highest")  # for the comparison with XLA
params = {
    "embed": random_matrix(0, VOCABULARY, WIDTH),
    "layers": {
        "qkv": random_matrix(1, LAYERS, WIDTH, 3 * WIDTH),
        "out": random_matrix(2, LAYERS, WIDTH, WIDTH),
        "up": random_matrix(3, LAYERS, WIDTH, 4 * WIDTH),
        "down": random_matrix(4, LAYERS, 4 * WIDTH, WIDTH),
    },
}
tokens, _ = decode(jax_mpk.megakernel(decode_step), params, empty_cache())
expected, _ = decode(decode_step, params, empty_cache())
assert tokens.tolist() == expected.tolist()
print("The text matches XLA:", tokens.tolist())
