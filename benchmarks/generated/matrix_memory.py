"""Linear attention: a matrix for each head, which decays, takes an outer product, and is read by a query.

Its axes are b for the batch, h for heads, and k and v for the features of keys and of values.
"""

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.architecture import matrix
from benchmarks.decoder.draws import Arrays

from .choices import Choices
from .convolution import Convolution
from .linear import Linear, LinearForm, Projections, low_rank, low_rank_weights
from .norms import KINDS, norm, norm_weights
from .packed_state import PackedState


class MatrixMemory:
    def __init__(self, pick: Choices, width: int) -> None:
        self._rule = pick("rule", "head_decay", "key_decay", "delta", "removal", "normalised")
        keys = pick.size("key_size", 16, 64, 64, 64, 96, 128, 128, 256, tiny=(8, 16))
        values = pick.size("value_size", 64, 64, 128, 128, 192, 256, tiny=(8, 24))
        self._heads = heads = pick.size("state.heads", max(1, width // max(keys, values)), tiny=(1, 3, 4))
        self._order = pick("state.order", "hkv", "hkv", "hvk", "hvk", "khv", "vhk")
        self._is_einsum = pick.flag("state.einsum")
        self._norm = pick("group_norm", *KINDS)
        self._convolution, form = Convolution(pick, width), LinearForm(pick, "memory")
        self._in = Projections(form, width, [(heads, keys)] * 2 + [(heads, values)] * 2)
        self._out = Linear(form, (heads, values), width)
        sizes = {"h": heads, "k": keys, "v": values}
        shapes = {
            "earlier": self._convolution.state_shape,
            "memory": tuple(sizes[axis] for axis in self._order),
        }
        self._state = PackedState(
            pick, shapes | ({"total": (heads, keys)} if self._rule == "normalised" else {})
        )
        self.weights = {
            "taps": self._convolution.weights,
            "in": self._in.weights,
            "out": self._out.weights,
            "norm": norm_weights(self._norm, heads * values),
        }
        if self._rule in ("key_decay", "removal"):
            rank = pick.size("gate_rank", 8, 16, 32, 64, 96, 128, tiny=(4, 8))
            self.weights["gates"] = [low_rank_weights(width, rank, heads * keys)] * (
                1 + (self._rule == "removal")
            )
        else:
            self.weights["gates"] = [matrix(width, heads)] * 2

    def state(self, batch: int) -> Arrays:
        return self._state.arrays(batch)

    def __call__(self, weights: Arrays, state: Arrays, x: Array, inputs: Arrays) -> tuple[Array, Arrays]:
        def heads(array: Array) -> Array:
            return array.reshape(len(x), self._heads, -1).astype(jnp.float32)

        parts = dict(self._state.read(state))
        mixed, parts["earlier"] = self._convolution(weights["taps"], parts["earlier"], x)
        *qkv, gate = self._in(weights["in"], mixed, inputs)
        q, k, v = map(heads, qkv)
        k *= jax.lax.rsqrt((k * k).sum(-1, keepdims=True) + 1e-6)
        gates = [low_rank(w, mixed) if isinstance(w, dict) else mixed @ w for w in weights["gates"]]
        decay, rate = jnp.exp(-jax.nn.softplus(heads(gates[0]) - 2)), jax.nn.sigmoid(heads(gates[-1]))

        old = parts["memory"].astype(jnp.float32)
        memory = old * self._along("k", decay)
        if self._rule == "delta":
            v = rate * (v - self._read(memory, k))
        elif self._rule == "removal":
            memory -= self._outer(k * rate, self._read(old, k))
        elif self._rule != "key_decay":
            k *= rate
        parts["memory"] = memory + self._outer(k, v)
        y = self._read(parts["memory"], q)
        if self._rule == "normalised":
            parts["total"] = parts["total"] * decay + k
            y /= jnp.maximum(abs((parts["total"] * q).sum(-1, keepdims=True)), 1)
        y = norm(self._norm, weights["norm"], y.reshape(len(x), -1).astype(x.dtype), self._heads)
        return self._out(weights["out"], y * jax.nn.silu(gate), inputs), self._state.written(state, parts)

    def _along(self, axis: str, x: Array) -> Array:
        """`[b, h, axis]`, with the memory's axes."""
        return jnp.einsum(f"bh{axis}{'v' if axis == 'k' else 'k'}->b{self._order}", x[..., None])

    def _outer(self, k: Array, v: Array) -> Array:
        if self._is_einsum:
            return jnp.einsum(f"bhk,bhv->b{self._order}", k, v)
        return self._along("k", k) * self._along("v", v)

    def _read(self, memory: Array, k: Array) -> Array:
        if self._is_einsum:
            return jnp.einsum(f"b{self._order},bhk->bhv", memory, k)
        return jnp.einsum(f"b{self._order}->bhv", memory * self._along("k", k))
