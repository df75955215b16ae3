"""A Tunix model's own call, as the step of a `StepModel`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_mpk.generation import StepModel

# Tunix's sampler prefills once, from position 0, and Gemma 3 and 4 rely on that. These families do not.
_PREFILL_ANYWHERE = {f"tunix.models.{family}.model" for family in ("gemma", "llama3", "qwen2", "qwen3")}


def step_model(
    model: nnx.Module,
    *,
    context: int,
    chunks: bool | None = None,
    tokenizer: Any = None,
    stop_tokens: Iterable[int] = (),
) -> StepModel:
    """Makes a model that Tunix's sampler takes into one that `Engine`, `generate` and `create_app` take.

    Its weights are `nnx.state(model)`. `chunks` says whether the model can prefill a piece of a prompt that
    starts anywhere. By default only the families that are known to can. The rest is as for `StepModel`.
    """
    graph, state = nnx.split(model)

    def step(state: nnx.State, cache: Any, tokens: Array, positions: Array) -> tuple[Array, Any]:
        return nnx.merge(graph, state, copy=True)(tokens, positions, cache, _causal(positions, context))

    return StepModel(
        step,
        state,
        _empty_cache(model, context),
        context=context,
        chunks=_prefills_anywhere(model, context) if chunks is None else chunks,
        tokenizer=tokenizer,
        stop_tokens=stop_tokens,
    )


@dataclass(frozen=True, eq=False)
class Policy:
    """A model as Tunix's rollouts see it, which differs in two ways from the model alone.

    Its logprobs are those after the temperature but before top-k and top-p, so the step divides the logits.
    And no later token attends to a pad token that was sampled, so the cache notes where those are.
    """

    graph: nnx.GraphDef
    state: nnx.State
    temperature: float
    pad: int
    context: int  # the least that it needs
    chunks: bool | None

    @property
    def weights(self) -> tuple[nnx.State, np.ndarray]:
        return self.state, np.asarray(self.temperature, np.float32)

    def step_model(self, context: int) -> StepModel:
        graph, pad, model = self.graph, self.pad, nnx.merge(self.graph, self.state)

        def step(weights: Any, cache: Any, tokens: Array, positions: Array) -> tuple[Array, Any]:
            (state, temperature), (layers, is_real) = weights, cache
            is_real = jax.lax.dynamic_update_slice(is_real, tokens != pad, (0, positions[0, 0]))
            mask = _causal(positions, context) & is_real[:, None]
            logits, layers = nnx.merge(graph, state, copy=True)(tokens, positions, layers, mask)
            return logits.astype(jnp.float32) / temperature, (layers, is_real)

        cache = _empty_cache(model, context), jnp.zeros((1, context), bool)
        chunks = _prefills_anywhere(model, context) if self.chunks is None else self.chunks
        return StepModel(step, self.weights, cache, context=context, chunks=chunks)


def _causal(positions: Array, context: int) -> Array:
    return jnp.arange(context) <= positions[..., None]


def _prefills_anywhere(model: nnx.Module, context: int) -> bool:
    config = _config_of(model)
    modules = {kind.__module__ for kind in type(model).__mro__}  # Qwix gives an adapted model a subclass
    if "tunix.models.gemma3.model" in modules:  # only its window is misplaced
        return context <= config.sliding_window_size
    # Tunix's flash attention takes only whole prompts.
    return bool(modules & _PREFILL_ANYWHERE) and not getattr(config, "use_flash_attention", False)


def _empty_cache(model: nnx.Module, context: int) -> Any:
    """For one sequence, as Tunix's sampler makes it."""
    config = _config_of(model)
    dtype = getattr(config, "dtype", None) or jax.tree.leaves(nnx.state(model))[0].dtype
    if hasattr(model, "init_cache"):
        return model.init_cache(1, context, dtype)
    if not all(hasattr(config, name) for name in ("num_layers", "num_kv_heads", "head_dim")):
        raise TypeError(
            f"{type(model).__name__} is no Tunix model: it needs init_cache(batch, slots, dtype), or a "
            "config with num_layers, num_kv_heads and head_dim."
        )
    keys = jnp.zeros((1, context, config.num_kv_heads, config.head_dim), dtype)
    layer = {"k": keys, "v": keys, "end_index": jnp.zeros(1, jnp.int32)}
    return {f"layer_{depth}": dict(layer) for depth in range(config.num_layers)}


def _config_of(model: nnx.Module) -> Any:
    return getattr(model, "config", None)
