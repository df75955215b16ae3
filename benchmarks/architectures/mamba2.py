"""Mamba-2, with one token padded to a chunk and sent through the form that reads a prompt."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Architecture, Random, bias, gain, matrix
from .parts import rms_norm, short_convolution

TAPS = 4


def decays_between(log_decays: Array) -> Array:
    """`[..., i, j]` is what is left at time i of an input at time j, and zero before it."""
    totals, times = jnp.cumsum(log_decays, -1), log_decays.shape[-1]
    causal = jnp.tril(jnp.ones((times, times), bool))
    return jnp.exp(jnp.where(causal, totals[..., :, None] - totals[..., None, :], -jnp.inf))


def chunked_scan(
    x: Array, dt: Array, rate: Array, b: Array, c: Array, state: Array, chunk: int
) -> tuple[Array, Array]:
    """The state-space dual of `state = exp(dt * rate) * state + dt * x * b` and `y = state @ c`.

    Axes: b batch, z and y chunks, t and s times in a chunk, h heads, p a head's features, n the state's.
    """
    batch, length = x.shape[:2]

    def chunks(array: Array) -> Array:
        padding = [(0, 0), (0, -length % chunk)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, padding).reshape(batch, -1, chunk, *array.shape[2:])

    x, dt, b, c = map(chunks, (x, dt, b, c))
    x, log_decays = x * dt[..., None], (rate * dt).transpose(0, 3, 1, 2)
    totals = jnp.cumsum(log_decays, -1)
    within = jnp.einsum("bzthn,bzshn,bhzts,bzshp->bzthp", c, b, decays_between(log_decays), x)

    added = jnp.einsum("bzthn,bhzt,bzthp->bzhpn", b, jnp.exp(totals[..., -1:] - totals), x)
    across = decays_between(jnp.pad(totals[..., -1], ((0, 0), (0, 0), (1, 0))))
    states = jnp.einsum("bhyz,bzhpn->byhpn", across, jnp.concatenate([state[:, None], added], 1))
    carried = jnp.einsum("bzthn,bzhpn,bhzt->bzthp", c, states[:, :-1], jnp.exp(totals))
    return (within + carried).reshape(batch, -1, *x.shape[3:])[:, :length], states[:, -1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2(Architecture):
    """The defaults are half of the 2.7B model's layers. Activations and states are float32."""

    layers: int = 32
    width: int = 2560
    vocabulary: int = 50_288
    heads: int = 80
    head_size: int = 64
    state_size: int = 128
    chunk: int = 256

    TINY: ClassVar = {"layers": 2, "heads": 6, "head_size": 16, "state_size": 24, "chunk": 32}

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.state_size

    def weights(self) -> Arrays:
        layer = {
            "norm": gain(self.width),
            "in": matrix(self.width, self.inner + self.channels + self.heads),
            "taps": matrix(TAPS, 1, self.channels),
            "taps_bias": bias(self.channels),
            "dt_bias": gain(self.heads, mean=-3),
            "log_rate": gain(self.heads),
            "skip": gain(self.heads),
            "out_norm": gain(self.inner),
            "out": matrix(self.inner, self.width),
        }
        embedding = matrix(self.vocabulary, self.width, inputs=self.width)
        return {"embedding": embedding, "layers": [layer] * self.layers, "norm": gain(self.width)}

    def state(self) -> Any:
        shapes = {"window": (self.channels, TAPS - 1), "scan": (self.heads, self.head_size, self.state_size)}
        layer = {n: Random((self.batch, *shape), traffic=2, dtype=jnp.float32) for n, shape in shapes.items()}
        return [layer] * self.layers

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x, updated = jnp.take(weights["embedding"], tokens, 0).astype(jnp.float32), []
        for layer, held in zip(weights["layers"], state, strict=True):
            mixed, held = self._mix(rms_norm(x, layer["norm"]), layer, held)
            x = x + mixed
            updated.append(held)
        return rms_norm(x, weights["norm"]) @ weights["embedding"].T, updated

    def _mix(self, x: Array, weights: Arrays, state: Arrays) -> tuple[Array, Arrays]:
        gate, inputs, dt = jnp.split(x @ weights["in"], [self.inner, self.inner + self.channels], -1)
        inputs, window = short_convolution(inputs, state["window"].mT, weights["taps"])
        inputs = jax.nn.silu(inputs + weights["taps_bias"])
        x, b, c = jnp.split(inputs, [self.inner, self.inner + self.state_size], -1)
        x = x.reshape(*dt.shape, self.head_size)
        b, c = (jnp.broadcast_to(shared[:, :, None], (*dt.shape, self.state_size)) for shared in (b, c))
        dt, rate = jax.nn.softplus(dt + weights["dt_bias"]), -jnp.exp(weights["log_rate"].astype(jnp.float32))
        y, scan = chunked_scan(x, dt, rate, b, c, state["scan"], self.chunk)
        y = (y + weights["skip"][:, None] * x).reshape(gate.shape) * jax.nn.silu(gate)
        return rms_norm(y, weights["out_norm"]) @ weights["out"], {"window": window.mT, "scan": scan}
