"""Attention over a KV cache, with its masks."""

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.architecture import Random, matrix
from benchmarks.architectures.parts import (
    MASKED,
    rms_norm,
    rotary_angles,
    rotate_halves,
    rotate_neighbours,
    soft_cap,
)
from benchmarks.decoder.draws import Arrays

from .choices import Choices
from .kv_cache import KVCache
from .linear import Linear, LinearForm, Projections


class Attention:
    def __init__(self, pick: Choices, width: int) -> None:
        self._size = size = pick.size("head_size", 64, 64, 80, 96, 128, 128, 128, 256, tiny=(16, 24))
        self._kv_heads = pick.size("kv_heads", 1, 1, 2, 3, 4, 5, 8, 8, 16, 32, tiny=(1, 2, 3))
        full = max(1, width // (size * self._kv_heads))
        self._group = pick.size("group", full, full, full, max(1, full // 2), full + 1, tiny=(1, 2, 5))
        heads = self._kv_heads * self._group
        self.cache = KVCache(pick, self._kv_heads, size)
        self._mask = pick("mask", "where", "where", "bias", "window", "argument", "after_exp")
        self._grouping = pick("grouping", "reshape", "reshape", "group_first", "repeat")
        self._rotary = pick("rotary", "halves", "halves", "neighbours", "partial", "none")
        self._extra = pick(
            "attention.extra", "none", "none", "qk_norm", "soft_cap", "sinks", "head_gate", "slopes"
        )
        self._joins_new_token = self.cache.write not in ("ring", "shift") and pick.flag(
            "attends_before_write", 6
        )
        form, kv = LinearForm(pick, "attention"), (self._kv_heads, size)
        self._qkv, self._out = (
            Projections(form, width, [(heads, size), kv, kv]),
            Linear(form, (heads, size), width),
        )
        extras = {
            "head_gate": matrix(width, heads),
            "sinks": Random((heads,)),
            "slopes": Random((heads,), 1e-3, 1e-4),
        }
        self.weights = {"qkv": self._qkv.weights, "out": self._out.weights, "extra": extras.get(self._extra)}

    def state(self, batch: int) -> Arrays:
        return self.cache.state(batch)

    def __call__(self, weights: Arrays, state: Arrays, x: Array, inputs: Arrays) -> tuple[Array, Arrays]:
        positions = inputs["positions"] if self.cache.has_row_positions else inputs["position"]
        each_row = jnp.broadcast_to(positions, len(x))
        q, k, v = (each.reshape(len(x), -1, self._size) for each in self._qkv(weights["qkv"], x, inputs))
        if self._extra == "qk_norm":
            q, k = rms_norm(q), rms_norm(k)
        q, k = self._rotated(q, each_row) * self._size**-0.5, self._rotated(k, each_row)
        updated = self.cache.written(state, k, v, positions)
        keys, values = self.cache.read(state if self._joins_new_token else updated, x.dtype)
        scores, ages = self._contracted("d", "s", q, keys).astype(jnp.float32), self._ages(each_row)
        visible = ages >= self._joins_new_token
        if self._mask == "window":
            visible &= ages < self.cache.capacity // 2
        elif self._mask == "argument":
            visible &= inputs["is_text"]
        if self._joins_new_token:
            k, v = (self._for_each_head(each) for each in (k, v))
            scores = jnp.concatenate([scores, (q * k).sum(-1, keepdims=True)], -1)
            ages, visible = (
                jnp.pad(ages, ((0, 0), (0, 1))),
                jnp.pad(visible, ((0, 0), (0, 1)), constant_values=True),
            )
        shares = self._shares(weights["extra"], scores, ages[:, None], visible[:, None]).astype(x.dtype)
        y = self._contracted("s", "d", shares[..., : self.cache.capacity], values)
        if self._joins_new_token:
            y += shares[..., -1:] * v
        if self._extra == "head_gate":
            y *= jax.nn.sigmoid(x @ weights["extra"])[..., None]
        return self._out(weights["out"], y.reshape(len(x), -1).astype(x.dtype), inputs), updated

    def _rotated(self, x: Array, positions: Array) -> Array:
        if self._rotary == "none":
            return x
        turned = self._size // 2 if self._rotary == "partial" else self._size
        rotate = rotate_neighbours if self._rotary == "neighbours" else rotate_halves
        y = rotate(x[:, :, None, :turned], rotary_angles(positions[:, None], turned, 10_000))[:, :, 0]
        return jnp.concatenate([y, x[..., turned:]], -1)

    def _for_each_head(self, x: Array) -> Array:
        return (
            jnp.tile(x, (1, self._group, 1)) if self._grouping == "group_first" else x.repeat(self._group, 1)
        )

    def _contracted(self, summed: str, kept: str, x: Array, cached: Array) -> Array:
        """`[batch, heads, summed]` with the cache, to `[batch, heads, kept]`."""
        order = self.cache.order
        if self._grouping == "repeat":
            return jnp.einsum(
                f"bk{summed},{order}->bk{kept}", x, cached.repeat(self._group, order.index("k"))
            )
        heads, sizes = "kg", (self._kv_heads, self._group)
        if self._grouping == "group_first":
            heads, sizes = "gk", sizes[::-1]
        y = jnp.einsum(f"b{heads}{summed},{order}->b{heads}{kept}", x.reshape(len(x), *sizes, -1), cached)
        return y.reshape(*x.shape[:2], -1)

    def _ages(self, positions: Array) -> Array:
        """`[batch, slots]`: how many steps ago each slot was written. It is negative for an empty one."""
        slots, now = jnp.arange(self.cache.capacity), positions[:, None]
        if self.cache.write not in ("ring", "shift"):
            return now - slots
        ages = (now - slots) % len(slots) if self.cache.write == "ring" else len(slots) - 1 - slots
        return jnp.where(ages <= now, ages, -1)

    def _shares(self, extra: Array, scores: Array, ages: Array, visible: Array) -> Array:
        if self._extra == "soft_cap":
            scores = soft_cap(scores, 50)
        elif self._extra == "slopes":
            scores -= extra[:, None].astype(jnp.float32) * ages
        if self._mask == "after_exp":
            shares = jnp.exp(scores - scores.max(-1, keepdims=True)) * visible
            return shares / shares.sum(-1, keepdims=True)
        scores = scores + (1 - visible) * -1e9 if self._mask == "bias" else jnp.where(visible, scores, MASKED)
        if self._extra != "sinks":
            return jax.nn.softmax(scores)
        sinks = jnp.broadcast_to(extra[:, None], (*scores.shape[:2], 1))
        return jax.nn.softmax(jnp.concatenate([scores, sinks], -1))[..., :-1]
