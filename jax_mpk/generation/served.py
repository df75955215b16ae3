"""What the engine needs of a model."""

from __future__ import annotations

from typing import Any, Protocol

import jax
import numpy as np

from jax_mpk.models import Decoder, Span, Tokenizer
from jax_mpk.models.drafts import Draft
from jax_mpk.models.overrides import call_or_forward, call_with_span

from .own import StepModel


class Served(Protocol):
    """A pytree whose leaves are its weights, as an NNX module is. Every model from `jax_mpk.load` is one.

    It may also have `tokenizer`, a `jax_mpk.models.Tokenizer`, `stop_tokens` and `token_bans`.
    """

    @property
    def vocabulary(self) -> int: ...

    @property
    def context(self) -> int:
        """The most tokens in a text, prompt included."""

    def empty_cache(self, pages: int, page_size: int, /) -> Any:
        """For each layer, its keys and its values: two arrays [pages, heads, page_size, head size]."""

    def forward(self, tokens: jax.Array, span: Span, cache: Any, /) -> tuple[jax.Array, Any]:
        """For tokens [B, T], the logits [B, T, vocabulary] and the new cache. `attend` must use the cache."""


def require_no_draft(model: Any) -> None:
    if isinstance(model, Draft):
        raise ValueError(
            f"This checkpoint is a {type(model).__name__} draft, which cannot run alone: "
            "give it as the draft of the model that it was made for."
        )


def require_served(model: Any) -> None:
    require_no_draft(model)
    if missing := [
        name for name in ("vocabulary", "context", "empty_cache", "forward") if not hasattr(model, name)
    ]:
        raise TypeError(
            f"Expected a model from jax_mpk.load, not {type(model).__name__}. A model of your own needs "
            f"{', '.join(missing)} to generate text; without them, wrap its step in jax_mpk.StepModel."
        )


def weights_of(model: Served, leaves: list[Any]) -> list[jax.Array]:
    """The model's leaves on the device, so that no call has to send them."""
    if leaves and leaves[0] is model:
        raise TypeError(
            f"{type(model).__name__} is not a pytree: make it an NNX module, or register it with jax."
        )
    if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
        raise ValueError(
            "This model has shapes but no weights: use jax_mpk.load or with_random_weights, "
            "or give its engine some with update_weights."
        )
    # On a CPU, device_put alone may share the memory of an array that its owner goes on to change.
    return [jax.device_put(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]


def dtype_of(model: Served) -> np.dtype:
    """What the model computes in. For one of your own, that is what its `empty_cache` gives."""
    if isinstance(model, Decoder):
        return model.dtype
    if isinstance(model, StepModel):
        return model.static.step.dtype
    return jax.tree.leaves(jax.eval_shape(lambda model: model.empty_cache(1, 1), model))[0].dtype


def overrides_call(model: Decoder) -> bool:
    return type(model).__call__ is not Decoder.__call__


def run_model(model: Served, tokens: jax.Array, span: Span, cache: Any) -> tuple[jax.Array, Any]:
    """`forward`, by way of whatever `model(...)` would put around it."""
    if not isinstance(model, Decoder):
        return call_or_forward(model)(tokens, span, cache)
    if overrides_call(model):
        return call_with_span(model, tokens, span, cache)
    return model.forward(tokens, span, cache)


def stop_tokens_of(model: Served) -> tuple[int, ...]:
    return tuple(getattr(model, "stop_tokens", ()))


def tokenizer_of(model: Served) -> Tokenizer | None:
    return getattr(model, "tokenizer", None)


def require_tokenizer(model: Served) -> Tokenizer:
    tokenizer = tokenizer_of(model)
    if tokenizer is None and isinstance(model, StepModel):
        raise ValueError("The model cannot take or give text: pass StepModel a tokenizer.")
    if tokenizer is None:
        raise ValueError(
            "The checkpoint has no tokenizer.json, so it cannot take or give text: "
            "save its tokenizer beside it with transformers' save_pretrained."
        )
    return tokenizer
