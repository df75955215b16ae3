"""The decode step of a variant, and its arguments."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.features.attention import (
    Arrays,
    Place,
    attention,
    norm,
    pool_pages,
    random_attention,
    random_layer_cache,
)
from benchmarks.features.experts import mlp, random_mlp
from benchmarks.features.matrices import multiply, random_matrix
from benchmarks.features.variants import Sizes, Variant
from benchmarks.forms import Draw


@dataclass(frozen=True)
class Decoder:
    variant: Variant
    sizes: Sizes

    def step(self, weights: Arrays, cache: list[Arrays], inputs: Arrays) -> tuple[Array, list[Arrays]]:
        """Gives logits [B, T, V] and the new cache."""
        variant, sizes = self.variant, self.sizes
        weights, cache, inputs = jax.tree.map(jnp.asarray, (weights, cache, inputs))
        x, place, updated = weights["embedding"][inputs["tokens"]], self._place(inputs), []
        for layer, own in zip(weights["layers"], cache, strict=True):
            attended, own = attention(variant, sizes, layer, own, norm(x, layer["attention_norm"]), place)
            x += attended
            rows = norm(x, layer["mlp_norm"]).reshape(-1, sizes.width)
            x += mlp(variant, sizes, layer["mlp"], rows).reshape(x.shape)
            updated.append(own)
        return multiply(variant.weights, norm(x, weights["norm"]), weights["head"]), updated

    def _place(self, inputs: Arrays) -> Place:
        lengths, count = inputs["lengths"], self.sizes.tokens
        offsets = jnp.arange(self.sizes.capacity) - lengths[:, None, None]
        if self.variant.mask == "tree":
            ancestry = inputs["ancestry"]
            depths = ancestry.sum(-1) - 1
            in_tree = jnp.take_along_axis(ancestry, offsets.clip(0, count - 1), -1) & (offsets < count)
            visible = (offsets < 0) | in_tree
        else:
            depths = jnp.arange(count)
            visible = inputs["visible"] if self.variant.mask == "argument" else offsets <= depths[:, None]
        return Place(lengths, lengths[:, None] + depths, visible, inputs.get("table"))

    def weights(self, dtype: Any, draw: Draw) -> Arrays:
        variant, sizes = self.variant, self.sizes
        table = (sizes.vocabulary, sizes.width)

        def layer() -> Arrays:
            norms = {name: draw((sizes.width,), dtype, 1, 0.1) for name in ("attention_norm", "mlp_norm")}
            attending = random_attention(variant, sizes, dtype, draw)
            return norms | attending | {"mlp": random_mlp(variant, sizes, dtype, draw)}

        return {
            "embedding": draw(table, dtype, 0, 1),
            "layers": [layer() for _ in range(sizes.layers)],
            "norm": draw((sizes.width,), dtype, 1, 0.1),
            "head": random_matrix(variant.weights, table, sizes.scale_group, dtype, draw),
        }

    def cache(self, dtype: Any, draw: Draw) -> list[Arrays]:
        """Every slot is random, so that a wrong mask or page shows."""
        return [random_layer_cache(self.variant, self.sizes, dtype, draw) for _ in range(self.sizes.layers)]

    def inputs(self, lengths: Any, seed: int = 0) -> Arrays:
        """For one length, or one for each row. The seed draws the tokens and the mask, but not the pages."""
        sizes, generator = self.sizes, np.random.default_rng(seed)
        rows = (sizes.batch, sizes.tokens)
        inputs: Arrays = {
            "tokens": generator.integers(0, sizes.vocabulary, rows, np.int32),
            "lengths": np.broadcast_to(lengths, sizes.batch).astype(np.int32),
        }
        if self.variant.cache.startswith("paged"):
            pages = np.random.default_rng(0).permutation(pool_pages(sizes)).astype(np.int32)
            inputs["table"] = pages[: sizes.batch * sizes.capacity // sizes.page].reshape(sizes.batch, -1)
        if self.variant.mask == "tree":  # ancestry[b, t, u]: u is t, or lies between t and the root
            ancestry = inputs["ancestry"] = np.tile(np.eye(sizes.tokens, dtype=bool), (sizes.batch, 1, 1))
            for row, node in np.ndindex(rows):
                ancestry[row, node] |= ancestry[row, generator.integers(max(node, 1))]
        if self.variant.mask == "argument":
            written = np.arange(sizes.capacity) < inputs["lengths"][:, None, None] + sizes.tokens
            inputs["visible"] = written & (generator.random((*rows, sizes.capacity)) < 0.7)
        return inputs

    def abstract_arguments(self, dtype: Any = "bfloat16") -> tuple[Any, ...]:
        """The step's arguments, with no memory behind the weights and the cache."""

        def draw(shape: tuple[int, ...], dtype: Any, mean: float, spread: float) -> Array:
            return jnp.zeros(shape, dtype)

        return *jax.eval_shape(lambda: (self.weights(dtype, draw), self.cache(dtype, draw))), self.inputs(0)
