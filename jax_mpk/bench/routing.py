"""Makes a random mixture of experts choose the same experts at any precision.

With ordinary random weights, rounding sends a token to another expert every few layers. Two correct runs
then differ by as much as a fault would, and parity could not be judged.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mpk.models import Decoder
from jax_mpk.models.experts import Router
from jax_mpk.models.layers import Linear

_WRITERS = ("o_proj", "out_proj", "down_proj", "fc2_latent_proj", "per_layer_projection")  # into the residual


def settle_routing(model: Decoder) -> None:
    """Reserves some features, which only routers read and no layer writes. Each token sets one of them.

    A router's logits are then one column of its weights times a positive number, so their order is exact.
    The step does the same work as before. A model on several devices is settled share by share.
    """
    width, table = model.config.width, model.token_table
    count = max(1, width // 8)
    held = table.shard_shape if isinstance(table, Linear) else table.embedding.shape
    is_free, tokens = jnp.arange(width) >= count, jnp.arange(held[0])

    def marked(rows: jax.Array) -> jax.Array:
        mark = (tokens[:, None] % count == jnp.arange(width)) * jnp.abs(rows).max()
        return jnp.where(is_free, rows, mark)

    if isinstance(table, Linear):
        table.hold(marked(table.rows(tokens)))
    else:
        table.embedding.set_value(marked(table.embedding[...]))

    for path, node in nnx.iter_graph(model):
        name = path[-1] if path else None
        if isinstance(node, Router):
            for role, parameter in vars(node).items():
                if isinstance(parameter, nnx.Param):  # with a bias, the order would depend on that number
                    parameter.set_value(parameter[...] * (~is_free if role == "weight" else 0))
        elif name == "down_proj_bias":
            node.set_value(node[...] * is_free)
        elif name in _WRITERS and node.shape[-2] == width:
            node.keep_outputs(is_free)
