"""Experts by sorting the rows, counting each expert's, and `ragged_dot`."""

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import matrix


def share_used(experts: int, chosen: int, batch: int) -> float:
    """On average, if rows choose at random."""
    return 1 - (1 - chosen / experts) ** batch


def expert_weights(width: int, hidden: int, experts: int, chosen: int, batch: int) -> Arrays:
    used = share_used(experts, chosen, batch)
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {name: matrix(experts, *shape, inputs=shape[0], traffic=used) for name, shape in shapes.items()}


def apply_experts(x: Array, weights: Arrays, choices: Array, tile: int = 1) -> Array:
    """Each of the `[batch, 1, chosen]` choices' results. Products pad their rows to a multiple of `tile`."""
    order = jnp.argsort(choices.ravel())
    counts = jnp.bincount(choices.ravel(), length=len(weights["gate"]))

    def product(rows: Array, matrices: Array) -> Array:
        padded = jnp.pad(rows, ((0, -len(rows) % tile), (0, 0)))
        return jax.lax.ragged_dot(padded, matrices, counts)[: len(rows)]

    rows = jnp.repeat(x[:, 0], choices.shape[-1], 0)[order]
    hidden = jax.nn.silu(product(rows, weights["gate"])) * product(rows, weights["up"])
    return product(hidden, weights["down"])[jnp.argsort(order)].reshape(*choices.shape, -1)


def weighted_sum(results: Array, shares: Array) -> Array:
    return jnp.einsum("btkm,btk->btm", results.astype(jnp.float32), shares).astype(results.dtype)
