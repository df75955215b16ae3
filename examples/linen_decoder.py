"""Decodes with a Linen model that keeps a `cache` collection, one kernel a token."""

import jax
import jax.numpy as jnp
from flax import linen

import jax_mpk

VOCABULARY, WIDTH, CONTEXT = 200, 64, 32


class Decoder(linen.Module):
    @linen.compact
    def __call__(self, token: jax.Array) -> jax.Array:
        x = linen.Embed(VOCABULARY, WIDTH)(token)
        x = x + linen.MultiHeadAttention(4, decode=True)(linen.LayerNorm()(x))
        return linen.Dense(VOCABULARY)(linen.gelu(linen.Dense(4 * WIDTH)(x)))


jax.config.update("jax_default_matmul_precision", "highest")  # for the comparison with XLA
model = Decoder()
variables = model.init(jax.random.key(0), jnp.zeros((1, CONTEXT), jnp.int32))  # the length sizes the cache
token = jnp.zeros((1, 1), jnp.int32)

plain_step, weights, cache = jax_mpk.convert(model, variables)
step = jax.jit(jax_mpk.megakernel(plain_step), donate_argnums=1)
for _ in range(8):
    expected = plain_step(weights, cache, token)[0]
    logits, cache = step(weights, cache, token)
    assert jnp.allclose(logits, expected, atol=1e-4)
    token = logits.argmax(-1)

print("Every step matches XLA. The last token is", token.item())
