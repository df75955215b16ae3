"""Decodes with a model made of stock NNX layers, one kernel a token."""

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mpk

VOCABULARY, WIDTH, CONTEXT = 200, 64, 32


class Decoder(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=True, rngs=rngs)
        self.attention.init_cache((1, CONTEXT, WIDTH))
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.head = nnx.Linear(4 * WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, token: jax.Array) -> jax.Array:
        x = self.embed(token)
        x = x + self.attention(self.norm(x))
        return self.head(nnx.gelu(self.up(x)))


jax.config.update("jax_default_matmul_precision", "highest")  # for the comparison with XLA
model = Decoder(nnx.Rngs(0))
token = jnp.zeros((1, 1), jnp.int32)

step, weights, cache = jax_mpk.convert(model)
step = jax.jit(jax_mpk.megakernel(step), donate_argnums=1)
for _ in range(8):
    logits, cache = step(weights, cache, token)
    assert jnp.allclose(logits, model(token), atol=1e-4)
    token = logits.argmax(-1)

print("Every step matches XLA. The last token is", token.item())
