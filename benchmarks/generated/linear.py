"""Matmuls: the layouts of their weights, int8, adapters, and several that share an input."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.architecture import Random, bias, matrix, stacked_layers
from benchmarks.decoder.draws import Arrays

from .block import at_index
from .choices import Choices

_INT8_SPREAD = 30
_SCALE_GROUP = 64
ADAPTERS = 4  # among which each row has its own, with adapter=per_row

Size = int | tuple[int, int]  # features, or heads and the features of each


class LinearForm:
    """How the matmuls of one block are stored and spelled."""

    def __init__(self, pick: Choices, block: str, may_adapt: bool = True) -> None:
        self._pick, self._block = pick, block
        self.layout = pick(
            f"{block}.layout", "in_out", "in_out", "out_in", "left", "heads", "heads_first", "heads_out_in"
        )
        self.format = pick(
            f"{block}.format", *["bfloat16"] * 8, "float32", "int8_after", "int8_before", "int8_groups"
        )
        self.has_bias = pick.flag(f"{block}.bias", 4)
        spellings = "chain", "chain", "einsum", "transposed", "over_heads", "per_row"
        self.adapter = pick(f"{block}.adapter", *["none"] * 16, *spellings) if may_adapt else "none"
        self.rank = pick.size("rank", 8, 16, 16, 32, 64, 128, tiny=(4, 8)) if self.adapter != "none" else 0

    @property
    def packing(self) -> str:
        kinds = "separate", "separate", "fused", "fused", "interleaved", "stacked", "stacked_einsum"
        return self._pick(f"{self._block}.packing", *kinds)


class Linear:
    """In its einsums, h and i are the input's heads and features, g and o the output's, and r the rank."""

    def __init__(self, form: LinearForm, inputs: Size, outputs: Size) -> None:
        self._form, self._sizes = form, {"r": form.rank}
        self._in, self._out = self._axes("hi", inputs), self._axes("go", outputs)
        axes, depth = self._in + self._out, math.prod(self._shape(self._in))
        if form.layout in ("out_in", "left", "heads_out_in"):
            axes = self._out + self._in
        elif form.layout == "heads_first":
            axes = "".join(sorted(axes, key=lambda axis: axis not in "gh"))
        self._stored = axes
        self.weights = self._matrix(depth) | self._adapter(depth)
        if form.has_bias:
            self.weights["bias"] = bias(*self._shape(self._out))

    def _axes(self, names: str, size: Size) -> str:
        sizes = size if isinstance(size, tuple) else (size,)
        sizes = sizes if self._form.layout.startswith("heads") else (math.prod(sizes),)
        self._sizes |= zip(names[-len(sizes) :], sizes, strict=True)
        return names[-len(sizes) :]

    def _shape(self, axes: str) -> tuple[int, ...]:
        return tuple(self._sizes[axis] for axis in axes)

    def _matrix(self, depth: int) -> Arrays:
        shape, kind = self._shape(self._stored), self._form.format
        if not kind.startswith("int8"):
            return {"w": Random(shape, spread=depth**-0.5, dtype=jnp.dtype(kind))}
        groups = self._sizes["i"] // math.gcd(self._sizes["i"], _SCALE_GROUP) if kind == "int8_groups" else 1
        scales = tuple({"h": 1, "i": groups}.get(axis, self._sizes[axis]) for axis in self._stored)
        scale = depth**-0.5 / _INT8_SPREAD
        return {
            "w": Random(shape, spread=_INT8_SPREAD, dtype=jnp.int8),
            "scale": Random(self._shape(self._out) if kind == "int8_after" else scales, scale, scale / 10),
        }

    def _adapter(self, depth: int) -> Arrays:
        kind, rank, width = self._form.adapter, self._form.rank, math.prod(self._shape(self._out))
        if kind == "none":
            return {}
        shapes = {
            "chain": ((depth, rank), (rank, width)),
            "transposed": ((rank, depth), (width, rank)),
            "per_row": ((ADAPTERS, depth, rank), (ADAPTERS, rank, width)),
        }.get(kind) or map(self._shape, self._adapter_axes)
        down, up = shapes
        return {"a": matrix(*down, inputs=depth), "b": matrix(*up, inputs=16 * rank)}

    @property
    def _adapter_axes(self) -> tuple[str, str]:
        if self._form.adapter == "einsum":
            return f"{self._in}r", f"r{self._out}"
        # Both halves keep the matrix's axis of heads, even where the second then sums over it alone.
        heads = self._in[:-1] + self._out[:-1]
        return f"{heads}ir", f"{heads}ro"

    def __call__(self, weights: Arrays, x: Array, inputs: Arrays) -> Array:
        """`[batch, inputs]` to `[batch, outputs]`."""
        y = self._product(weights, x.reshape(len(x), *self._shape(self._in)))
        if self._form.has_bias:
            y += weights["bias"]
        y = y.reshape(len(x), -1)
        return y + 0.5 * self._adapted(weights["a"], weights["b"], x, inputs) if "a" in weights else y

    def _product(self, weights: Arrays, x: Array) -> Array:
        w, kind = weights["w"].astype(x.dtype) if "scale" in weights else weights["w"], self._form.format
        if kind == "float32":
            w = w.astype(x.dtype)
        elif kind == "int8_before":
            w *= weights["scale"]
        elif kind == "int8_groups":
            axis = self._stored.index("i")
            groups = w.reshape(*w.shape[:axis], weights["scale"].shape[axis], -1, *w.shape[axis + 1 :])
            w = (groups * jnp.expand_dims(weights["scale"], axis + 1)).reshape(w.shape)
        if self._form.layout == "left":
            y = (w @ x.T).T
        elif self._form.layout == "out_in":
            y = x @ w.T
        else:
            y = jnp.einsum(f"b{self._in},{self._stored}->b{self._out}", x, w)
        return y * weights["scale"] if kind == "int8_after" else y

    def _adapted(self, a: Array, b: Array, x: Array, inputs: Arrays) -> Array:
        kind = self._form.adapter
        if kind == "chain":
            return x @ a @ b
        if kind == "transposed":
            return x @ a.T @ b.T
        if kind == "per_row":
            return jnp.einsum(
                "br,bro->bo", jnp.einsum("bi,bir->br", x, a[inputs["adapter"]]), b[inputs["adapter"]]
            )
        (down, up), x = self._adapter_axes, x.reshape(len(x), *self._shape(self._in))
        if kind == "einsum":
            y = jnp.einsum(f"b{self._in},{down},{up}->b{self._out}", x, a, b)
        else:
            low = f"b{self._out[:-1]}r"
            y = jnp.einsum(f"{low},{up}->b{self._out}", jnp.einsum(f"b{self._in},{down}->{low}", x, a), b)
        return y.reshape(len(x), -1)


class Projections:
    """Several matmuls of one input. Only those of the last one's size are stacked or interleaved."""

    def __init__(self, form: LinearForm, width: int, outputs: Sequence[Size]) -> None:
        self._packing = form.packing if len(outputs) > 1 else "separate"
        self._sizes = [math.prod(size) if isinstance(size, tuple) else size for size in outputs]
        alike = len(list(itertools.takewhile(lambda size: size == outputs[-1], reversed(outputs))))
        self._packed = {"separate": 0, "fused": len(outputs)}.get(self._packing, alike)
        self._singles = [Linear(form, width, size) for size in outputs[: len(outputs) - self._packed]]
        self.weights: Arrays = {"singles": [linear.weights for linear in self._singles]}
        if self._packing.startswith("stacked"):
            self._linear = Linear(form, width, outputs[-1])
            self.weights["packed"] = stacked_layers(self._linear.weights, alike)
        elif self._packed:
            total, last = sum(self._sizes[-self._packed :]), outputs[-1]
            has_heads = isinstance(last, tuple) and total % last[1] == 0
            self._linear = Linear(form, width, (total // last[1], last[1]) if has_heads else total)
            self.weights["packed"] = self._linear.weights

    def __call__(self, weights: Arrays, x: Array, inputs: Arrays) -> list[Array]:
        singles = [
            linear(own, x, inputs) for linear, own in zip(self._singles, weights["singles"], strict=True)
        ]
        return [*singles, *self._unpacked(weights["packed"], x, inputs)] if self._packed else singles

    def _unpacked(self, weights: Arrays, x: Array, inputs: Arrays) -> Any:
        if self._packing == "stacked":
            return [self._linear(at_index(weights, n), x, inputs) for n in range(self._packed)]
        if self._packing == "stacked_einsum":
            return jax.vmap(self._linear, (0, None, None))(weights, x, inputs)
        y = self._linear(weights, x, inputs)
        if self._packing == "interleaved":
            return [y[:, n :: self._packed] for n in range(self._packed)]
        return jnp.split(y, list(itertools.accumulate(self._sizes[:-1])), -1)


def low_rank_weights(inputs: int, rank: int, outputs: int) -> Arrays:
    return {"down": matrix(inputs, rank), "up": matrix(rank, outputs), "bias": bias(outputs)}


def low_rank(weights: Arrays, x: Array) -> Array:
    """A narrow projection, as gates and decays have."""
    return jnp.tanh(x @ weights["down"]) @ weights["up"] + weights["bias"]
