"""One decoder, written in every form that forms.py lists."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks.forms import CONTRACTED, WEIGHT_AXES, Form, Sizes, groups

Arrays = dict[str, Any]
Step = Callable[[Any, Arrays, Arrays], tuple[Array, Arrays]]

F32 = jnp.float32
EPSILON, ROTARY_BASE, SOFT_CAP = 1e-5, 1e4, 5.0


@dataclass(frozen=True)
class Decoder:
    """Activations are [batch, ...]. It computes in its embedding's type, unless the form says float32."""

    form: Form
    sizes: Sizes

    @property
    def placement(self) -> NamedSharding | None:
        """The sharding of a step's results, where that is part of their type."""
        is_explicit = self.form.wrapper == "explicit"
        return NamedSharding(_mesh(AxisType.Explicit), PartitionSpec()) if is_explicit else None

    def inputs(self, token: Any, position: Any) -> Arrays:
        """A step's last argument. With a position for each row, row b lags b slots behind."""
        rows = position - np.arange(self.sizes.batch, dtype=np.int32)
        inputs = {"token": token, "position": rows if self.form.position == "per_row" else position}
        if self.form.mask == "argument":
            inputs["visible"] = rows[:, None] >= np.arange(self.sizes.capacity, dtype=np.int32)
        if self.form.wrapper == "passthrough":
            inputs["unused"] = np.zeros(3, np.float32)
        return inputs

    def bind(self, weights: Arrays) -> tuple[Step, Arrays | None]:
        """`step(weights, cache, inputs) -> (logits, cache)`, and the weights to pass to it."""
        step = self._wrapped(self._step)
        if self.form.weight_source == "closed_over":
            return lambda _, cache, inputs: step(weights, cache, inputs), None
        return step, weights

    def _wrapped(self, step: Step) -> Step:
        match self.form.wrapper:
            case "jit":
                return jax.jit(step)
            case "nested":
                return jax.jit(jax.checkpoint(jax.jit(step)))
            case "explicit":
                return lambda *arrays: step(*jax.sharding.reshard(arrays, self.placement))
            case "shard_map":
                whole = PartitionSpec()
                return jax.shard_map(
                    step, mesh=_mesh(AxisType.Auto), in_specs=whole, out_specs=whole, check_vma=False
                )
        return step

    def _annotated(self, x: Array) -> Array:
        """What a sharded or differentiable model does to each block's output."""
        match self.form.wrapper:
            case "nested":
                return checkpoint_name(_with_custom_vjp(_with_custom_jvp(x)), "block")
            case "shard_map":
                return lax.psum(x, "model") + lax.axis_index("model").astype(x.dtype)
            case "constraint":
                return lax.with_sharding_constraint(
                    x, NamedSharding(_mesh(AxisType.Auto), PartitionSpec("model"))
                )
        return x

    def _step(self, weights: Arrays, cache: Arrays, inputs: Arrays) -> tuple[Array, Arrays]:
        form, table = self.form, jnp.asarray(weights["embedding"])
        x = table.at[inputs["token"]].get(mode="fill" if form.embedding == "fill" else "promise_in_bounds")
        if form.dtypes in ("converted", "mixed"):
            x = x.astype(F32)
        shared = {name: array for name, array in cache.items() if name != "layers"}
        if form.mask == "segments":
            slot = jnp.reshape(inputs["position"] - shared.get("prompt_length", 0), (-1, 1))
            shared["segments"] = jnp.where(jnp.arange(self.sizes.capacity) == slot, 1, shared["segments"])
        x, layers = self._layers(x, weights["layers"], cache["layers"], inputs | shared)
        return self._norm(x, weights, "norm") @ table.T.astype(x.dtype), shared | {"layers": layers}

    def _layers(self, x: Array, weights: Any, cache: Any, context: Arrays) -> tuple[Array, Any]:
        is_indexed = "l" in self.form.cache_layout  # one array for all layers, which each updates
        if self.form.stacking == "loop":
            updated: list[Arrays] = []
            for n, layer in enumerate(weights):
                x, own = self._block(
                    x, layer, cache if is_indexed else cache[n], n if is_indexed else None, context
                )
                cache, updated = (own, updated) if is_indexed else (cache, [*updated, own])
            return x, cache if is_indexed else updated
        if self.form.stacking == "transposed_scan":
            weights = weights | {
                name: jnp.swapaxes(weights[name], 0, 1) for name in WEIGHT_AXES[self.form.weights]
            }
        if not is_indexed:
            return lax.scan(lambda x, xs: self._block(x, xs[0], xs[1], None, context), x, (weights, cache))

        def body(carry: tuple[Array, Arrays], xs: tuple[Arrays, Array]) -> tuple[tuple[Array, Arrays], None]:
            return self._block(carry[0], xs[0], carry[1], xs[1], context), None

        return lax.scan(body, (x, cache), (weights, jnp.arange(self.sizes.layers)))[0]

    def _block(
        self, x: Array, weights: Arrays, cache: Arrays, layer: Any, context: Arrays
    ) -> tuple[Array, Arrays]:
        attended, cache = self._attention(
            self._norm(x, weights, "attention_norm"), weights, cache, layer, context
        )
        after = x + self._annotated(attended)
        hidden = self._norm(x if self.form.block == "parallel" else after, weights, "mlp_norm")
        return after + self._annotated(self._mlp(hidden, weights)), cache

    def _norm(self, x: Array, weights: Arrays, name: str) -> Array:
        y, gain = x.astype(F32), weights[name].astype(x.dtype)

        def mean(z: Array) -> Array:
            return z.mean(-1, keepdims=True)

        match self.form.norm:
            case "product":
                return (y * lax.rsqrt(mean(y * y) + EPSILON)).astype(x.dtype) * gain
            case "square":
                return gain * (y / jnp.sqrt(mean(jnp.square(y)) + EPSILON)).astype(x.dtype)
            case "power":
                y = y * gain * (mean(y**2) + EPSILON) ** -0.5
            case "gain_first":
                y = (y - jnp.zeros_like(mean(y))) * (lax.rsqrt(mean(lax.square(y)) + EPSILON) * gain)
            case "one_plus_gain":
                y = y * lax.rsqrt(mean(jnp.square(y)) + EPSILON) * (1 + gain.astype(F32))
            case "dot_gain":
                return jnp.einsum("bm,m->bm", (y * lax.rsqrt(mean(y * y) + EPSILON)).astype(x.dtype), gain)
            case "layer":
                y = (y - mean(y)) / jnp.sqrt(y.var(-1, keepdims=True) + EPSILON) * gain + weights[
                    f"{name}_shift"
                ]
            case "layer_moments":
                variance = jnp.maximum(0, mean(jnp.square(y)) - jnp.square(mean(y)))
                y = (y - mean(y)) * (lax.rsqrt(variance + EPSILON) * gain) + weights[f"{name}_shift"]
        return y.astype(x.dtype)

    def _project(self, x: Array, weights: Arrays, name: str) -> Array:
        """The result has the batch, then the weight's stored axes that are not contracted."""
        form, weight = self.form, jnp.asarray(weights[name])
        axes = groups(WEIGHT_AXES[form.weights][name])
        summed = [n for n, group in enumerate(axes) if group[0] in CONTRACTED.get(name, "m")]
        x = x.reshape(len(x), *(weight.shape[n] for n in summed))
        if form.dtypes == "converted":
            weight = weight.astype(x.dtype)
        own = range(1, x.ndim)
        if form.weights == "left":
            y = lax.dot_general(weight, x, ((summed, own), ((), ())), preferred_element_type=x.dtype).T
        else:
            weight, summed = (weight.T, [0]) if form.weights == "out_in" else (weight, summed)
            y = lax.dot_general(x, weight, ((own, summed), ((), ())), preferred_element_type=x.dtype)
        if form.dtypes == "int8":
            y *= weights[f"{name}_scale"]
        return y + weights[f"{name}_bias"] if form.biases == "all" else y

    def _mlp(self, x: Array, weights: Arrays) -> Array:
        if "gate" in weights:
            gate, up = self._project(x, weights, "gate"), self._project(x, weights, "up")
        else:
            both = self._project(x, weights, "gate_up")
            if self.form.weights == "interleaved":
                gate, up = both[:, ::2], both[:, 1::2]
            else:
                gate, up = jnp.split(both, 2, -1) if both.ndim == 2 else (both[:, 0], both[:, 1])
        return self._project(jax.nn.silu(gate) * up, weights, "down")

    def _heads(self, x: Array, weights: Arrays) -> list[Array]:
        """Queries, keys and values, each [batch, heads, head size]."""
        sizes = self.sizes
        if "qkv" in weights:
            fused = self._project(x, weights, "qkv").reshape(len(x), -1, sizes.head_size)
            return jnp.split(fused, [sizes.heads, sizes.heads + sizes.kv_heads], 1)
        if "kv" in weights:
            return [self._project(x, weights, "q"), *jnp.unstack(self._project(x, weights, "kv"), axis=1)]
        return [self._project(x, weights, name).reshape(len(x), -1, sizes.head_size) for name in "qkv"]

    def _angles(self, positions: Array, pairs: int) -> Array:
        """[batch or 1, 1, pairs]."""
        timescales = ROTARY_BASE ** (jnp.arange(pairs, dtype=F32) / pairs)
        match self.form.angles:
            case "dot":
                outer = (((), ()), ((), ()))
                return lax.dot_general(positions, 1 / timescales, outer, "highest", F32)
            case "division":
                return positions[..., None] / timescales
            case "table":
                table = np.outer(
                    np.arange(2 * self.sizes.capacity), ROTARY_BASE ** -(np.arange(pairs) / pairs)
                )
                return jnp.asarray(table, F32)[positions]
            case "corrected":
                blend = jnp.clip((64 / (2 * math.pi * timescales) - 1) / 3, 0, 1)
                slowed = jnp.where(blend < 1, (1 - blend) / 8 + blend, 1) / timescales
                return positions[..., None] * slowed
        return positions[..., None] * (1 / timescales)

    def _rotated(self, x: Array, positions: Array) -> Array:
        style = self.form.rotary
        pairs = x.shape[-1] // (4 if style == "partial" else 2)
        angles = self._angles(positions, pairs)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if style == "negate":
            turned = jnp.concatenate([-x[..., pairs:], x[..., :pairs]], -1)
            return (x * jnp.tile(cos, 2) + turned * jnp.concatenate([sin, sin], -1)).astype(x.dtype)
        if style == "complex":
            parts = x.astype(F32).reshape(*x.shape[:-1], pairs, 2)
            z = lax.complex(parts[..., 0], parts[..., 1]) * lax.complex(cos, sin)
            return jnp.stack([z.real, z.imag], -1).reshape(x.shape).astype(x.dtype)
        if style == "interleaved":
            a, b = x[..., ::2], x[..., 1::2]
            return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape).astype(x.dtype)
        a, b = jnp.split(x, 2, -1) if style == "split" else (x[..., :pairs], x[..., pairs : 2 * pairs])
        kept = [x[..., 2 * pairs :]] if style == "partial" else []
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, *kept], -1).astype(x.dtype)

    def _written(self, array: Array, new: Array, layer: Any, slot: Array) -> Array:
        """`new` is [batch, heads, head size]; `slot` is a scalar, or has one for each row."""
        layout, array, new = self.form.cache_layout, jnp.asarray(array), new.astype(array.dtype)
        if self.form.write == "scatter":
            rows = jnp.arange(len(new))
            where = {"l": layer, "b": rows, "s": jnp.broadcast_to(slot, rows.shape)}
            return array.at[tuple(where.get(letter, slice(None)) for letter in layout)].set(new)

        def arranged(x: Array, axes: str) -> Array:
            missing = "".join(letter for letter in layout if letter not in axes)
            return x.reshape(x.shape + (1,) * len(missing)).transpose(
                [(axes + missing).index(a) for a in layout]
            )

        if self.form.write == "where":
            here = arranged(jnp.arange(self.sizes.capacity) == slot.reshape(-1, 1), "bs")
            if layer is None:
                return jnp.where(here, arranged(new, "bkd"), array)
            return array.at[layer].set(jnp.where(here[0], arranged(new, "bkd")[0], array[layer]))

        def update(old: Array, block: Array, slot: Array) -> Array:
            letters = layout if old.ndim == len(layout) else layout.replace("b", "")
            return lax.dynamic_update_slice(old, block, [{"l": layer, "s": slot}.get(a, 0) for a in letters])

        batch = layout.index("b")
        return (jax.vmap(update, (batch, batch, 0), batch) if slot.ndim else update)(
            array, arranged(new, "bkd"), slot
        )

    def _stored(self, cache: Arrays, name: str, new: Array, layer: Any, slot: Array) -> Arrays:
        arrays = {name: new}
        if self.form.cache_type == "int8":
            scale = jnp.abs(new.astype(F32)).max(-1, keepdims=True) / 127
            arrays = {name: jnp.round(new / scale), f"{name}_scale": scale}
        return cache | {key: self._written(cache[key], value, layer, slot) for key, value in arrays.items()}

    def _visible(self, last: Array, context: Arrays) -> Array:
        """[batch or 1, slots], given the number of the token that was just written."""
        capacity = self.sizes.capacity
        slots, window, column = jnp.arange(capacity), capacity * 3 // 4, last.reshape(-1, 1)
        match self.form.mask:
            case "window":
                return (slots <= column) & (slots > column - window)
            case "ring":
                age = (column - slots) % capacity
                return (age <= column) & (age < window)
            case "segments":
                return context["segments"] == 1
            case "table":
                causal = jnp.tril(jnp.ones((capacity, capacity), bool))
                return causal[last] if last.ndim else lax.dynamic_slice(causal, (last, 0), (1, capacity))
            case "argument":
                return context["visible"]
        return slots <= column

    def _masked(self, scores: Array, visible: Array) -> Array:
        how, _, size = self.form.masking.partition("_")
        fill = {"": -1e30, "huge": -2.38e38, "lowest": float(jnp.finfo(F32).min)}[size]
        return scores + jnp.where(visible, 0, fill) if how == "bias" else jnp.where(visible, scores, fill)

    def _attention(
        self, x: Array, weights: Arrays, cache: Arrays, layer: Any, context: Arrays
    ) -> tuple[Array, Arrays]:
        form, position = self.form, jnp.asarray(context["position"])
        if form.position == "counters":
            counter = jnp.asarray(cache["counter"])
            position = counter if layer is None else counter[layer]
            cache = cache | {"counter": counter + 1 if layer is None else counter.at[layer].add(1)}
        q, k, v = self._heads(x, weights)
        q, k = (self._rotated(y, position.reshape(-1, 1)) for y in (q, k))
        last = position - context["prompt_length"] if form.softmax == "two_caches" else position
        slot = last % self.sizes.capacity if form.mask == "ring" else last
        cache = self._stored(self._stored(cache, "keys", k, layer, slot), "values", v, layer, slot)

        def read(name: str) -> Array:
            parts = [jnp.asarray(cache[key]) for key in (name, f"{name}_scale") if key in cache]
            array, *scale = parts if layer is None else [part[layer] for part in parts]
            return array.astype(x.dtype) * scale[0] if scale else array

        mixed = self._attend(q, read, self._visible(last, context), weights, context)
        return self._project(mixed.astype(x.dtype), weights, "out"), cache

    def _attend(
        self, q: Array, read: Callable[[str], Array], visible: Array, weights: Arrays, context: Arrays
    ) -> Array:
        form, sizes, layout = self.form, self.sizes, self.form.cache_layout.removeprefix("l")
        copies = sizes.heads // sizes.kv_heads if form.grouping == "repeat" else 1
        q = q.reshape(len(q), sizes.kv_heads * copies, -1, sizes.head_size)
        order = "sbkg" if form.softmax == "first_axis" else "bkgs"

        def heads_of(name: str) -> Array:
            return jnp.repeat(read(name), copies, layout.index("k")) if copies > 1 else read(name)

        def scores(name: str, visible: Array) -> Array:
            raw = jnp.einsum(f"bkgd,{layout}->{order}", q, heads_of(name)).astype(F32) / math.sqrt(
                sizes.head_size
            )
            raw = SOFT_CAP * jnp.tanh(raw / SOFT_CAP) if form.softmax == "soft_cap" else raw
            return self._masked(
                raw, visible.T[:, :, None, None] if order[0] == "s" else visible[:, None, None]
            )

        def mix(shares: Array, name: str) -> Array:
            return jnp.einsum(f"{order},{layout}->bkgd", shares.astype(q.dtype), heads_of(name))

        def unnormalised(prefix: str, visible: Array) -> tuple[Array, Array, Array]:
            logits = scores(f"{prefix}keys", visible)
            top = logits.max(-1, keepdims=True)
            shares = jnp.exp(logits - top)
            return top, shares.sum(-1, keepdims=True), mix(shares, f"{prefix}values")

        if form.softmax == "two_caches":
            in_prompt = jnp.arange(sizes.capacity)[None] < context["prompt_length"]
            (top_a, sum_a, a), (top_b, sum_b, b) = (
                unnormalised("prompt_", in_prompt),
                unnormalised("", visible),
            )
            top = jnp.maximum(top_a, top_b)
            share_a, share_b = jnp.exp(top_a - top), jnp.exp(top_b - top)
            return (a * share_a + b * share_b) / (sum_a * share_a + sum_b * share_b)
        logits = scores("keys", visible)
        if form.softmax == "sinks":
            sinks = jnp.broadcast_to(weights["sinks"].reshape(*q.shape[1:3], 1), (*q.shape[:3], 1))
            return mix(jax.nn.softmax(jnp.concatenate([logits, sinks], -1))[..., :-1], "values")
        return mix(jax.nn.softmax(logits, order.index("s")), "values")


def _mesh(kind: AxisType) -> jax.sharding.Mesh:
    return jax.make_mesh((1,), ("model",), (kind,), devices=jax.devices()[:1])


_with_custom_jvp = jax.custom_jvp(lambda x: x)
_with_custom_jvp.defjvp(lambda primals, tangents: (*primals, *tangents))
_with_custom_vjp = jax.custom_vjp(lambda x: x)
_with_custom_vjp.defvjp(lambda x: (x, None), lambda _, gradient: (gradient,))
