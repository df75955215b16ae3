"""Recurrences with a state for each channel, after a short convolution."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.architecture import gain, matrix
from benchmarks.decoder.draws import Arrays

from .choices import Choices
from .convolution import Convolution
from .linear import Linear, LinearForm, Projections
from .packed_state import PackedState

Parts = dict[str, Array]


class VectorMemory:
    def __init__(self, pick: Choices, width: int) -> None:
        self._cell = pick("cell", "rg_lru", "selective", "selective", "lstm", "wkv", "convolution_only")
        inner = width * pick.size("expansion", 1, 1, 2)
        self._convolution, form = Convolution(pick, inner), LinearForm(pick, "cell")
        self._in, self._out = Projections(form, width, [inner] * 2), Linear(form, inner, width)
        shapes: dict[str, tuple[int, ...]] = {"earlier": self._convolution.state_shape}
        cell: Arrays = {}
        if self._cell == "selective":
            size, rank = pick.size("state_size", 16, 16, 64, tiny=(4,)), math.ceil(width / 16)
            shapes["h"] = (inner, size)
            cell = {
                "select": matrix(inner, rank + 2 * size),
                "dt": matrix(rank, inner),
                "rate": gain(inner, size),
            }
        elif self._cell != "convolution_only":
            blocks = math.gcd(inner, pick.size("gate_blocks", 4, 8, 16, 32))
            gates, states = {"rg_lru": (2, "h"), "lstm": (4, "hc"), "wkv": (1, "abp")}[self._cell]
            shapes |= dict.fromkeys(states, (inner,))
            cell = {
                "gates": [matrix(blocks, inner // blocks, inner // blocks, inputs=inner // blocks)] * gates
            }
            cell["rate"] = gain(inner)
        self._state = PackedState(pick, shapes)
        self.weights = {
            "taps": self._convolution.weights,
            "in": self._in.weights,
            "out": self._out.weights,
            "cell": cell,
        }

    def state(self, batch: int) -> Arrays:
        return self._state.arrays(batch)

    def __call__(self, weights: Arrays, state: Arrays, x: Array, inputs: Arrays) -> tuple[Array, Arrays]:
        parts = dict(self._state.read(state))
        u, gate = self._in(weights["in"], x, inputs)
        y, parts["earlier"] = self._convolution(weights["taps"], parts["earlier"], u)
        if self._cell != "convolution_only":
            y, changed = _CELLS[self._cell](weights["cell"], parts, y)
            parts |= changed
        y = y.astype(x.dtype) * jax.nn.gelu(gate)
        return self._out(weights["out"], y, inputs), self._state.written(state, parts)


def _block_diagonal(x: Array, blocks: Array) -> Array:
    y = jnp.einsum("bhi,hio->bho", x.reshape(len(x), len(blocks), -1), blocks)
    return y.reshape(x.shape).astype(jnp.float32)


def _rg_lru(weights: Arrays, state: Parts, x: Array) -> tuple[Array, Parts]:
    keep, admit = (jax.nn.sigmoid(_block_diagonal(x, blocks)) for blocks in weights["gates"])
    decay = jnp.exp(-keep * jax.nn.softplus(weights["rate"]))
    h = decay * state["h"] + jnp.sqrt(1 - decay**2) * admit * x
    return h, {"h": h}


def _selective(weights: Arrays, state: Parts, x: Array) -> tuple[Array, Parts]:
    x, rank = jax.nn.silu(x), len(weights["dt"])
    low, b, c = jnp.split(x @ weights["select"], [rank, rank + state["h"].shape[-1]], -1)
    dt = jax.nn.softplus((low @ weights["dt"]).astype(jnp.float32) - 2)
    decay = jnp.exp(jnp.einsum("bd,dn->bdn", dt, -jnp.exp(weights["rate"].astype(jnp.float32))))
    h = decay * state["h"] + jnp.einsum("bd,bn,bd->bdn", dt, b, x)
    return jnp.einsum("bdn,bn->bd", h, c) + x, {"h": h}


def _lstm(weights: Arrays, state: Parts, x: Array) -> tuple[Array, Parts]:
    i, f, z, o = (x + _block_diagonal(state["h"].astype(x.dtype), blocks) for blocks in weights["gates"])
    c = jax.nn.sigmoid(f + weights["rate"]) * state["c"] + jax.nn.sigmoid(i) * jnp.tanh(z)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return h, {"h": h, "c": c}


def _wkv(weights: Arrays, state: Parts, x: Array) -> tuple[Array, Parts]:
    """A running softmax over time: a is its numerator, b the log of its denominator, and p their shift."""
    k, faded = _block_diagonal(x, weights["gates"][0]), state["p"] - weights["rate"]
    p = jnp.maximum(faded, k)
    old, new = jnp.exp(faded - p), jnp.exp(k - p)
    a, total = old * state["a"] + new * x, old * jnp.exp(state["b"]) + new
    return a / total, {"a": a, "b": jnp.log(total), "p": p}


_CELLS = {"rg_lru": _rg_lru, "selective": _selective, "lstm": _lstm, "wkv": _wkv}
