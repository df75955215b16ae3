"""Gemma with a low-rank adapter beside every matrix, one KV head, and a scan over its layers."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Architecture, bias, matrix, stacked_layers
from .parts import MASKED, rotate_in_float32

ADAPTER_SCALE = 1.0  # alpha over the rank


def norm(x: Array, gain: Array) -> Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jnp.reciprocal(jnp.sqrt(mean_square + 1e-6)) * (1 + gain)).astype(x.dtype)


def adapted_einsum(equation: str, x: Array, weights: Arrays) -> Array:
    """The adapter factors the weight's last two axes, whatever the equation does with the others."""
    operands, result = equation.split("->")
    rows, (*stack, inputs, outputs) = operands.split(",")
    axes, narrow = "".join(stack), result.replace(outputs, "r")
    low = jnp.einsum(f"{rows},{axes}{inputs}r->{narrow}", x, weights["a"])
    change = jnp.einsum(f"{narrow},{axes}r{outputs}->{result}", low, weights["b"])
    return jnp.einsum(equation, x, weights["w"]) + change * ADAPTER_SCALE


def adapted_dot(x: Array, weights: Arrays) -> Array:
    return x @ weights["w"] + (x @ weights["a"]) @ weights["b"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaLora(Architecture):
    """The defaults are Gemma 2B."""

    layers: int = 18
    width: int = 2048
    vocabulary: int = 257_152
    heads: int = 8
    head_size: int = 256
    mlp_width: int = 16_384
    rank: int = 16
    appends: bool = True  # layers concatenate the new row to the KV cache, which is written after the scan

    TINY: ClassVar = {"layers": 2, "heads": 3, "head_size": 16, "mlp_width": 112, "rank": 4}

    def _adapted(self, *shape: int) -> Arrays:
        *stack, inputs, outputs = shape
        return {
            "w": matrix(*shape, inputs=inputs),
            "a": matrix(*stack, inputs, self.rank, inputs=inputs),
            "b": matrix(*stack, self.rank, outputs, inputs=100 * self.rank),
        }

    def weights(self) -> Arrays:
        layer = {
            **dict.fromkeys(("mix_norm", "mlp_norm"), bias(self.width)),
            "q": self._adapted(self.heads, self.width, self.head_size),
            "kv": self._adapted(2, 1, self.width, self.head_size),
            "out": self._adapted(self.heads, self.head_size, self.width),
            "gate_and_up": self._adapted(2, self.width, self.mlp_width),
            "down": self._adapted(self.mlp_width, self.width),
        }
        return {
            "embedding": matrix(self.vocabulary, self.width, inputs=self.width),
            "layers": stacked_layers(layer, self.layers),
            "norm": bias(self.width),
        }

    def state(self) -> Any:
        cache = self.cache(self.layers, self.batch, self.capacity, 1, self.head_size)
        return {"caches": (cache, cache), "seen": np.int32(self.position)}

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        seen = state["seen"]

        @jax.checkpoint
        def layer(x: Array, own: Any) -> Any:
            weights, caches = own
            mixed, caches = self._attention(norm(x, weights["mix_norm"]), weights, caches, seen)
            x = x + mixed
            h = norm(x, weights["mlp_norm"])
            gate, up = ({name: both[i] for name, both in weights["gate_and_up"].items()} for i in (0, 1))
            hidden = jax.nn.gelu(adapted_dot(h, gate)) * adapted_dot(h, up)
            return x + adapted_dot(hidden, weights["down"]), caches

        x = weights["embedding"][tokens] * self.width**0.5
        x, caches = jax.lax.scan(layer, x, (weights["layers"], state["caches"]))
        if self.appends:
            caches = tuple(
                jax.lax.dynamic_update_slice_in_dim(old, longer[:, :, -1:], seen, 2)
                for old, longer in zip(state["caches"], caches, strict=True)
            )
        return norm(x, weights["norm"]) @ weights["embedding"].T, {"caches": caches, "seen": seen + 1}

    def _attention(self, x: Array, weights: Arrays, caches: Any, seen: Array) -> tuple[Array, Any]:
        positions = jnp.full((len(x), 1), seen)
        q = rotate_in_float32(adapted_einsum("btm,hmd->bthd", x, weights["q"]), positions)
        k, v = adapted_einsum("btm,ckmd->cbtkd", x, weights["kv"])
        pairs = zip(caches, (rotate_in_float32(k, positions), v), strict=True)
        if self.appends:
            k, v = (jnp.concatenate(pair, 1) for pair in pairs)
            visible = jnp.append(jnp.arange(self.capacity) < seen, True)
        else:
            k, v = (jax.lax.dynamic_update_slice_in_dim(*pair, seen, 1) for pair in pairs)
            visible = jnp.arange(self.capacity) <= seen
        grouped = (q * self.head_size**-0.5)[:, :, None]
        scores = jnp.einsum("btkgd,bskd->bkgts", grouped, k, preferred_element_type=jnp.float32)
        shares = jax.nn.softmax(jnp.where(visible, scores, MASKED)).astype(x.dtype)
        mixed = jnp.einsum("bkgts,bskd->btkgd", shares, v).reshape(q.shape)
        return adapted_einsum("bthd,hdm->btm", mixed, weights["out"]), (k, v)
