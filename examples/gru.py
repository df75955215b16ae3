"""A step that is no transformer: three stacked GRU cells, as one kernel."""

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mpk

LAYERS, WIDTH = 3, 96


class Recurrent(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.cells = nnx.List([nnx.GRUCell(WIDTH, WIDTH, rngs=rngs) for _ in range(LAYERS)])
        self.states = nnx.List([nnx.Cache(jnp.zeros((1, WIDTH))) for _ in range(LAYERS)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for cell, state in zip(self.cells, self.states, strict=True):
            state[...], x = cell(state[...], x)
        return x


jax.config.update("jax_default_matmul_precision", "highest")  # for the comparison with XLA
model = Recurrent(nnx.Rngs(0))

step, weights, state = jax_mpk.convert(model)
step = jax.jit(jax_mpk.megakernel(step), donate_argnums=1)
for x in jax.random.normal(jax.random.key(1), (8, 1, WIDTH)):
    y, state = step(weights, state, x)
    assert jnp.allclose(y, model(x), atol=1e-4)

print("Every step matches XLA.")
