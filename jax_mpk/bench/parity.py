"""Judges a step's result against XLA, before any timing is believed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.generation.runner.prefill import quick_jit
from jax_mpk.generation.sampling import Controls, candidates
from jax_mpk.generation.step import Layout, full_precision
from jax_mpk.models import Cache, Decoder, Span
from jax_mpk.models.caches import LayerCache, State, capacity_of, read
from jax_mpk.models.layers.attention import LayerKind
from jax_mpk.models.parallel import BY_HEAD, WHOLE, Devices, devices_of, weight_specs
from jax_mpk.models.quantisation.cache_dtypes import FP8
from jax_mpk.packing import unpack
from jax_mpk.tolerance import FLOAT32_TOLERANCE, narrow_tolerance, relative_error

_TOKEN_MARGIN = 8  # in units of a logit's allowed root-mean-square error
_STATE_SAMPLE = 1 << 16  # about the most elements of one array of recurrent state that are compared
_SLOTS = "keys and values"

Written = dict[str, np.ndarray]  # by what they are, each with all its layers pooled


class ParityError(RuntimeError):
    """A step's result differs from XLA's by more than rounding explains."""


@dataclass(frozen=True)
class Parity:
    error: float  # from a float32 run, relatively: of the new keys and values, or state if that is worse
    allowed: float


class Reference:
    """One step by XLA, in float32 and in the model's dtype.

    It runs a layer at a time, so it compiles quickly and needs room for only one layer in float32.
    """

    def __init__(
        self,
        model: Decoder,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        controls: Controls,
        layout: Layout,
    ) -> None:
        span = self._span = _span(layout, positions, capacity_of(cache, layout.pages))
        sampled = len(layout.last_positions) * tokens[0].size
        self._written, self._logits = _run(model, cache, tokens, span, jnp.dtype(jnp.float32))
        self._allowed, logit_error = dict.fromkeys(self._written, FLOAT32_TOLERANCE), FLOAT32_TOLERANCE
        if model.dtype != jnp.float32:
            written, logits = _run(model, cache, tokens, span, model.dtype)
            self._allowed = {
                name: narrow_tolerance(values, self._written[name], model.dtype)
                for name, values in written.items()
            }
            logit_error = narrow_tolerance(logits, self._logits, model.dtype)
        if any(leaf.dtype == FP8 for leaf in jax.tree.leaves(cache)):
            self._allowed[_SLOTS] += _one_fp8_level(self._written[_SLOTS])
        kept = np.asarray(_candidates(self._logits, jax.tree.map(lambda rows: rows[:1], controls)))
        margin = _TOKEN_MARGIN * logit_error * np.sqrt(np.mean(self._logits**2))
        self._least_logits = np.where(kept, self._logits, np.inf).min(-1)[:sampled] - margin

    def judge(self, cache: Cache, tokens: jax.Array) -> Parity:
        """Checks the slots that the step wrote, and that it chose tokens which the sampler allows.

        Of a tree only the root's slot is checked, since the loop's later steps overwrite the others.
        """
        parities = []
        for name, values in _pooled([_written(layer, self._span) for layer in cache if layer]).items():
            error, allowed = relative_error(values, self._written[name]), self._allowed[name]
            if not (error <= allowed and np.isfinite(self._written[name]).all()):
                raise ParityError(
                    f"The new {name} are {error:.2g} from XLA's float32 result, "
                    f"where {allowed:.2g} is allowed."
                )
            parities.append(Parity(error, allowed))
        chosen = zip(self._least_logits, tokens.ravel().tolist(), strict=True)
        for logits, (least, token) in zip(self._logits, chosen, strict=False):
            if not (0 <= token < len(logits) and logits[token] >= least):
                raise ParityError(f"Token {token} was chosen, which XLA's logits rule out.")
        return max(parities, key=lambda parity: parity.error / parity.allowed)


def _one_fp8_level(values: np.ndarray) -> float:
    """The relative error if the largest of them rounds the other way, which XLA's own run may escape."""
    return float(jnp.finfo(FP8).eps) * float(np.abs(values).max() / np.linalg.norm(values))


def _run(
    model: Decoder, cache: Cache, tokens: jax.Array, span: Span, dtype: Any
) -> tuple[Written, np.ndarray]:
    with full_precision(dtype):
        x, written, config = _embed(model, tokens, span, dtype), [], model.config
        lenders = {config.owner_of(depth) for depth, own in enumerate(cache) if not own}
        updated = list(cache)
        for depth, (layer, kind) in enumerate(zip(model.layers, config.layers, strict=True)):
            x, new = _layer(layer, x, span, updated[config.owner_of(depth)], kind, dtype)
            if cache[depth]:
                written.append(_written(new, span))
            if depth in lenders:
                updated[depth] = new
        return _pooled(written), np.asarray(_logits(model, x, dtype))


def _written(cache: LayerCache, span: Span) -> Written:
    if isinstance(cache, State):
        parts = {"inputs of convolutions": cache.inputs, "recurrent memories": cache.memory}
        return {name: np.asarray(_sample(part)) for name, part in parts.items() if part is not None}
    return {_SLOTS: np.asarray(_slot(cache, span))}


def _pooled(layers: list[Written]) -> Written:
    names = dict.fromkeys(name for layer in layers for name in layer)
    return {name: np.concatenate([layer[name] for layer in layers if name in layer]) for name in names}


@quick_jit
def _sample(state: jax.Array) -> jax.Array:
    return state.ravel()[:: state.size // _STATE_SAMPLE | 1].astype(jnp.float32)  # odd, to meet every column


def _cast(tree: Any, dtype: Any) -> Any:
    """Quantised values stay as they are, and so does what a narrow model keeps in float32."""

    def cast(array: jax.Array) -> jax.Array:
        return array.astype(dtype) if array.dtype in (jnp.bfloat16, jnp.float16) else array

    return jax.tree.map(cast, unpack(tree))


def _written_slot(cache: LayerCache, span: Span) -> jax.Array:
    rows = jnp.arange(len(span.first_slots))
    slots = [read(part, span.pages, jnp.float32)[rows, :, span.first_slots].ravel() for part in cache]
    return jnp.concatenate(slots).astype(jnp.float32)


_slot, _candidates = quick_jit(_written_slot), quick_jit(candidates)
_span = quick_jit(Layout.span, static_argnums=2)


def _on_shares(module: Any, dtype: Any, run: Callable[..., Any], x: Any, cache: LayerCache = ()) -> Any:
    """Calls run(module, x, cache), in this dtype, on each device. It gives a result and a cache."""
    weights, structure = jax.tree.flatten(module)

    def on_a_share(weights: list[Any], x: Any, cache: LayerCache) -> Any:
        return run(_cast(jax.tree.unflatten(structure, weights), dtype), x, _cast(cache, dtype))

    specs = (weight_specs(module), WHOLE, BY_HEAD), (WHOLE, BY_HEAD)
    return Devices(devices_of(module)).map(on_a_share, *specs)(weights, x, cache)


@partial(quick_jit, static_argnums=3)
def _embed(model: Decoder, tokens: jax.Array, span: Span, dtype: Any) -> Any:
    inputs = tokens.reshape(span.positions.shape), span.positions
    return _on_shares(model, dtype, lambda model, inputs, _: (model.embed(*inputs), ()), inputs)[0]


@partial(quick_jit, static_argnums=(4, 5))
def _layer(
    layer: Any, x: Any, span: Span, cache: LayerCache, kind: LayerKind, dtype: Any
) -> tuple[Any, LayerCache]:
    def run(layer: Any, inputs: tuple[Any, Span], cache: LayerCache) -> Any:
        return layer(inputs[0], inputs[1].seen_by(kind), cache)

    return _on_shares(layer, dtype, run, (x, span), cache)


@partial(quick_jit, static_argnums=2)
def _logits(model: Decoder, x: Any, dtype: Any) -> jax.Array:
    """[B * T, V]."""
    logits, _ = _on_shares(model, dtype, lambda model, x, _: (model.logits(x), ()), x)
    return logits.reshape(-1, model.config.vocabulary).astype(jnp.float32)
