"""A mixture of experts, in place of a layer's MLP."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from .cuts import Part
from .layers import ACTIVATIONS, Factory, Linear
from .memory import map_in_place, size_in_bytes
from .parallel import added_once, summed
from .quantisation.formats import PLAIN

MOST_EXPERTS = 4096
_MOST_DECODED_TOKENS = 64  # of a row; more are a prompt
_GATHERED_BYTES = 128 << 20  # of experts' weights at a time


# Multiplies by each token's experts in a stack, and adds their rows of a bias [experts, out] if given one.
Project = Callable[..., jax.Array]


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int  # by each token
    width: int  # of an expert's hidden layer
    normalised: bool  # the chosen experts' shares are scaled to sum to one
    dense_layers: frozenset[int] = frozenset()  # these keep an ordinary MLP
    gated: bool = True  # or else an expert has no gate_proj

    @property
    def hidden(self) -> Part:
        return Part("hidden units of an expert", self.width, may_pad=True)

    def choose(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The shares and the numbers of each token's experts."""
        best, chosen = jax.lax.top_k(logits if self.normalised else jax.nn.softmax(logits), self.chosen)
        return jax.nn.softmax(best) if self.normalised else best, chosen

    def share_read(self, tokens: int) -> float:
        """The part of a layer's experts that so many tokens are expected to choose, if they choose evenly."""
        return 1 - (1 - self.chosen / self.experts) ** tokens


class Experts(nnx.Module):
    """MLPs, each matrix stacked as [experts, out, in]. Each device has a shard of every expert."""

    def __init__(self, routing: Routing, width: int, activation: str, make: Factory) -> None:
        self.activation = activation
        widening = (routing.experts, width, routing.width, make.cut("outputs", routing.hidden))
        self.gate_proj = make.stack(*widening) if routing.gated else None
        self.up_proj = make.stack(*widening)
        self.down_proj = make.stack(routing.experts, routing.width, width, make.cut("inputs", routing.hidden))

    def compute(self, project: Project, x: jax.Array) -> jax.Array:
        """What an expert does to x. A family with another formula overrides this."""
        if self.gate_proj is None:
            return project(self.down_proj, ACTIVATIONS[self.activation](project(self.up_proj, x)))
        gate, up = project(self.gate_proj, x), project(self.up_proj, x)
        return project(self.down_proj, ACTIVATIONS[self.activation](gate) * up)

    def mix(self, x: jax.Array, shares: jax.Array, chosen: jax.Array) -> jax.Array:
        """For x [B, T, width], the sum of the chosen experts' [B * T, K] results, each times its share."""
        rows = x.reshape(-1, x.shape[-1])
        if chosen.size <= self.down_proj.shape[0]:
            results = self(rows, chosen)
        elif x.shape[-2] > _MOST_DECODED_TOKENS:
            results = self.by_expert(rows, chosen)
        else:  # gathering would read more than all the experts
            results = jnp.take_along_axis(self(rows, None), chosen[..., None], 1, mode="clip")
        return summed(
            (results * shares[..., None]).sum(1).astype(x.dtype).reshape(x.shape), self.down_proj.shard_spec
        )

    def __call__(self, x: jax.Array, chosen: jax.Array | None) -> jax.Array:
        """For tokens [N, width], the results [N, K, width] of the chosen experts [N, K], or of them all."""
        weight = "koi" if chosen is None else "nkoi"

        def project(stack: Linear, x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
            y = stack.multiply(f"{'ni' if x.ndim == 2 else 'nki'},{weight}->nko", x, chosen)
            return y if bias is None else y + added_once(PLAIN.pick(bias, chosen), stack.shard_spec)

        return self.compute(project, x)

    def _on_tiles(self, tiles: jax.Array, owners: jax.Array | None) -> jax.Array:
        """Each of the tiles [N, tokens, width] meets one expert: its owner, or else the one of its number."""

        def project(stack: Linear, x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
            if owners is not None:  # or XLA would not decode their nibbles in one pass
                stack = jax.lax.optimization_barrier(jax.tree.map(partial(PLAIN.pick, chosen=owners), stack))
            y = stack.multiply("tni,toi->tno", x)
            return y if bias is None else y + added_once(PLAIN.pick(bias, owners)[:, None], stack.shard_spec)

        return self.compute(project, tiles)

    def by_expert(self, x: jax.Array, chosen: jax.Array) -> jax.Array:
        """The same for many tokens. They are sorted into tiles, each of which meets one expert.

        Plain weights meet each expert's first tile where they lie. For any other tile they are gathered,
        in rounds, and a round with no token is skipped.
        """
        choices, experts, width = chosen.ravel(), self.down_proj.shape[0], x.shape[-1]
        stacks = filter(None, (self.gate_proj, self.up_proj, self.down_proj))
        in_place = int(all(stack.format == PLAIN for stack in stacks))  # of each expert's tiles
        tile = min(_tile_for(len(choices) / experts), len(x))
        spare = (len(choices) - 1) // tile * (tile < len(x)) + experts * (1 - in_place)
        at_once = max(1, _GATHERED_BYTES * experts // size_in_bytes(self))
        rounds = -(-spare // at_once)
        at_once, first = -(-spare // max(rounds, 1)), experts * in_place

        ranks = jnp.cumsum(choices[:, None] == jnp.arange(experts), 0, dtype=jnp.int32)
        own_tiles = jnp.maximum(-(-ranks[-1] // tile) - in_place, 0)
        ends, rank = jnp.cumsum(own_tiles), jnp.take_along_axis(ranks, choices[:, None], 1)[:, 0] - 1
        starts = jnp.where(rank < tile * in_place, choices, first + (ends - own_tiles)[choices] - in_place)
        places = jax.lax.optimization_barrier(starts * tile + rank)  # or XLA sums again for each element
        tokens = jnp.zeros((first + rounds * at_once) * tile, jnp.int32)
        tokens = tokens.at[places].set(jnp.arange(len(choices), dtype=jnp.int32) // chosen.shape[1])
        tokens = tokens.reshape(-1, tile)
        owners = (ends <= jnp.arange(rounds * at_once)[:, None]).sum(-1).reshape(rounds, at_once)

        def run(number: jax.Array, tiles: jax.Array) -> jax.Array:
            is_needed = number * at_once < ends[-1]
            return jax.lax.cond(is_needed, lambda: self._on_tiles(tiles, owners[number]), lambda: tiles)

        results = x[tokens[first:]]
        if rounds:
            results = map_in_place(run, results.reshape(rounds, at_once, tile, width)).reshape(results.shape)
        if in_place:
            # The host waits to learn of each round. These products come after, so that it can catch up.
            x, results = jax.lax.optimization_barrier((x, results))
            results = jnp.concatenate([self._on_tiles(x[tokens[:first]], None), results])
        return results.reshape(-1, width)[places].reshape(*chosen.shape, width)


def _tile_for(mean: float) -> int:
    """Room for most experts' tokens, since a further tile costs as much as hundreds of empty rows."""
    return 16 * math.ceil((mean + 8 * math.sqrt(mean)) / 16)


class Router(Linear):
    """Scores the experts. It is small and sensitive, so it is never quantised."""

    def logits(self, x: jax.Array) -> jax.Array:
        """For x [B, T, width], float32 [B * T, experts]."""
        rows = x.reshape(-1, x.shape[-1])
        logits = jnp.einsum("ni,ei->ne", rows, self.weight[...], preferred_element_type=jnp.float32)
        logits = self._adapted(rows, logits)
        return logits if self.bias is None else logits + self.bias[...]


class Mixture(nnx.Module):
    experts_class: ClassVar[type[Experts]] = Experts

    def __init__(self, routing: Routing, width: int, activation: str, make: Factory) -> None:
        self.routing = routing
        self.gate = Router((routing.experts, width), make.dtype)
        self.experts = self.experts_class(routing, width, activation, make)

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For x [B, T, width], the shares and the numbers of the chosen experts, each [B * T, K]."""
        return self.routing.choose(self.gate.logits(x))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.experts.mix(x, *self.route(x))
