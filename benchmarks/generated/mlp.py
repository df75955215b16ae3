"""MLPs, and mixtures of them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.architecture import matrix, stacked_layers
from benchmarks.decoder.draws import Arrays

from .block import at_index
from .choices import Choices
from .linear import Linear, LinearForm, Projections

_ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu, "relu2": lambda x: jax.nn.relu(x) ** 2}


class Mlp:
    def __init__(self, pick: Choices, width: int, name: str = "mlp") -> None:
        is_expert = name == "expert"
        sizes = (
            (512, 768, 1024, 1408, 2880, 4096)
            if is_expert
            else (2816, 4096, 4304, 5632, 6400, 8192, 11008, 16384)
        )
        hidden = pick.size(f"{name}.width", *sizes, tiny=(48, 100))
        self._activation = _ACTIVATIONS[pick(f"{name}.activation", *_ACTIVATIONS)]
        form, count = (
            LinearForm(pick, name, may_adapt=not is_expert),
            1 if pick.flag(f"{name}.ungated", 4) else 2,
        )
        self._up, self._down = Projections(form, width, [hidden] * count), Linear(form, hidden, width)
        self.weights = {"up": self._up.weights, "down": self._down.weights}

    def state(self, batch: int) -> Arrays:
        return {}

    def __call__(self, weights: Arrays, state: Arrays, x: Array, inputs: Arrays) -> tuple[Array, Arrays]:
        hidden, *others = self._up(weights["up"], x, inputs)
        hidden = self._activation(hidden)
        return self._down(weights["down"], hidden * others[0] if others else hidden, inputs), state


class Experts:
    """Each row's `preference` outweighs the router, so that no rounding changes its experts."""

    def __init__(self, pick: Choices, width: int, batch: int) -> None:
        self.count = pick.size("experts", 4, 8, 8, 16, 32, 60, 64, tiny=(3, 8))
        self._chosen = pick.size("chosen", *(min(n, self.count) for n in (1, 2, 2, 4, 6)), tiny=(1, 2))
        self._dispatch = pick("dispatch", "gathered", "gathered", "one_hot_after", "one_hot_before", "dense")
        self._expert = Mlp(pick, width, "expert")
        self._shared = Mlp(pick, width) if pick.flag("shared_expert", 4) else None
        share = 1 - (1 - self._chosen / self.count) ** batch
        experts = jax.tree.map(lambda leaf: dataclasses.replace(leaf, traffic=share), self._expert.weights)
        self.weights = {
            "router": matrix(width, self.count),
            "experts": stacked_layers(experts, self.count),
            "shared": self._shared and self._shared.weights,
        }

    def state(self, batch: int) -> Arrays:
        return {}

    def __call__(self, weights: Arrays, state: Arrays, x: Array, inputs: Arrays) -> tuple[Array, Arrays]:
        scores = jax.nn.softmax((x @ weights["router"]).astype(jnp.float32))
        _, chosen = jax.lax.top_k(scores + inputs["preference"], self._chosen)
        gates = jnp.take_along_axis(scores, chosen, -1)
        gates = (gates / (gates.sum(-1, keepdims=True) + 0.01)).astype(x.dtype)
        y = self._mixed(weights["experts"], x, chosen, gates)
        return y + self._shared(weights["shared"], {}, x, inputs)[0] if self._shared else y, state

    def _mixed(self, experts: Arrays, x: Array, chosen: Array, gates: Array) -> Array:
        def run(weights: Any, rows: Array) -> Array:
            return self._expert(weights, {}, rows, {})[0]

        if self._dispatch == "gathered":
            each = jax.vmap(jax.vmap(run, (0, None)))(at_index(experts, chosen), x[:, None])
            return jnp.einsum("bc,bcd->bd", gates, each[:, :, 0])
        one_hot = jax.nn.one_hot(chosen, self.count, dtype=x.dtype)
        if self._dispatch == "one_hot_before":
            each = jax.vmap(run)(experts, jnp.einsum("bce,bd->ebd", one_hot, x))
            return jnp.einsum("bce,bc,ebd->bd", one_hot, gates, each)
        each = jax.vmap(run, (0, None))(experts, x)
        if self._dispatch == "one_hot_after":
            return (jnp.einsum("bce,ebd->bcd", one_hot, each) * gates[..., None]).sum(1)
        all_gates = (
            jnp.zeros((len(x), self.count), x.dtype).at[jnp.arange(len(x))[:, None], chosen].set(gates)
        )
        return jnp.einsum("be,ebd->bd", all_gates, each)
