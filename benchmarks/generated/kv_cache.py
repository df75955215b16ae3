"""A KV cache: the order of its axes, its type, and how a token is written to it.

Axes: b batch, s slots, k KV heads, d features, and t for keys and values that share an array.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.architectures.architecture import Random
from benchmarks.decoder.draws import Arrays

from .choices import Choices

_INT8_SPREAD = 40


class KVCache:
    def __init__(self, pick: Choices, heads: int, head_size: int) -> None:
        self.capacity = pick.size("slots", 256, 1000, 1024, 1024, 2049, 4096, 4096, 8192, tiny=(24, 37))
        usual = ["bskd", "bksd"] * 3
        self.order = pick(
            "cache.order", *usual, "bkds", "bkds", "sbkd", "kbsd", "skbd", "bsdk", "bdks", "ksbd"
        )
        self._packing = pick("cache.packing", *["none"] * 4, "first", "second", "before_features", "features")
        self.write = pick(
            "cache.write",
            "slice",
            "slice",
            "index",
            "scatter",
            "scatter",
            "where",
            "one_hot",
            "ring",
            "shift",
        )
        self._dtype = pick("cache.dtype", *["bfloat16"] * 5, "float32", "int8")
        self._sizes = {"s": self.capacity, "k": heads, "d": head_size}

    @property
    def has_row_positions(self) -> bool:
        return self.write in ("scatter", "where", "one_hot")

    def state(self, batch: int) -> Arrays:
        shape = tuple((self._sizes | {"b": batch})[axis] for axis in self.order)
        is_int8 = self._dtype == "int8"
        parts = {"kv": Random(shape, spread=_INT8_SPREAD if is_int8 else 1, dtype=jnp.dtype(self._dtype))}
        if is_int8:
            scales = tuple(1 if axis == "d" else size for axis, size in zip(self.order, shape, strict=True))
            parts["scales"] = Random(scales, 1 / _INT8_SPREAD, 0.1 / _INT8_SPREAD)
        moves = 2 if self.write == "shift" else 1
        return {
            name: self._packed_like(dataclasses.replace(part, traffic=moves)) for name, part in parts.items()
        }

    @property
    def _stored(self) -> str:
        place = {"first": 0, "second": 1, "before_features": self.order.index("d")}.get(self._packing)
        return self.order if place is None else f"{self.order[:place]}t{self.order[place:]}"

    def _packed_like(self, part: Random) -> list[Random]:
        if self._packing == "none":
            return [part, part]
        sizes = dict(zip(self.order, part.shape, strict=True)) | {"t": 2}
        sizes["d"] *= 2 if self._packing == "features" else 1
        return [dataclasses.replace(part, shape=tuple(sizes[axis] for axis in self._stored))]

    def written(self, state: Arrays, key: Array, value: Array, positions: Array) -> Arrays:
        """`key` and `value` are `[b, k, d]`. `positions` is one number, or one for each row."""
        new = {"kv": [jnp.einsum(f"bskd->{self.order}", each[:, None]) for each in (key, value)]}
        if self._dtype == "int8":
            new["scales"] = [abs(x).max(self.order.index("d"), keepdims=True) / 127 for x in new["kv"]]
            new["kv"] = [
                jnp.round(x / scale).clip(-127, 127)
                for x, scale in zip(new["kv"], new["scales"], strict=True)
            ]
        packed = {name: self._packed(pair) for name, pair in new.items()}
        return jax.tree.map(
            lambda old, row: self._write(old, row.astype(old.dtype), positions), state, packed
        )

    def read(self, state: Arrays, dtype: jnp.dtype) -> list[Array]:
        """Keys and values, with their axes in `order`."""
        pair = self._unpacked(state["kv"])
        if "scales" not in state:
            return pair
        return [
            x.astype(dtype) * scale for x, scale in zip(pair, self._unpacked(state["scales"]), strict=True)
        ]

    def _packed(self, pair: list[Array]) -> list[Array]:
        if self._packing == "features":
            return [jnp.concatenate(pair, self.order.index("d"))]
        return pair if self._packing == "none" else [jnp.stack(pair, self._stored.index("t"))]

    def _unpacked(self, arrays: list[Array]) -> list[Array]:
        if self._packing == "none":
            return arrays
        if self._packing == "features":
            return jnp.split(arrays[0], 2, self.order.index("d"))
        return [lax.index_in_dim(arrays[0], n, self._stored.index("t"), keepdims=False) for n in range(2)]

    def _write(self, old: Array, row: Array, positions: Array) -> Array:
        axes = self._stored
        slots, rows = axes.index("s"), axes.index("b")
        if self.write in ("slice", "ring"):
            slot = positions % self.capacity if self.write == "ring" else positions
            return lax.dynamic_update_slice_in_dim(old, row, slot, slots)
        if self.write == "index":
            return old.at[(slice(None),) * slots + (positions,)].set(row.squeeze(slots))
        if self.write == "shift":
            return jnp.concatenate([lax.slice_in_dim(old, 1, None, axis=slots), row], slots)
        if self.write == "scatter":
            index = tuple(
                {"b": jnp.arange(len(positions)), "s": positions}.get(axis, slice(None)) for axis in axes
            )
            # Indexing puts the rows where two neighbouring indices are, and otherwise first.
            place = min(slots, rows) if abs(slots - rows) == 1 else 0
            return old.at[index].set(
                jnp.moveaxis(row.squeeze(slots), axes.replace("s", "").index("b"), place)
            )
        shape = [size if axis in "bs" else 1 for axis, size in zip(axes, old.shape, strict=True)]
        is_new = jnp.arange(self.capacity) == positions[:, None]
        is_new = (is_new if rows < slots else is_new.T).reshape(shape)
        if self.write == "where":
            return jnp.where(is_new, row, old)
        one_hot = is_new.astype(old.dtype)
        return old * (1 - one_hot) + row * one_hot
