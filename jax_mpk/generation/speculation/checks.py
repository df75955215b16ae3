"""Which models can speculate, and which can be their drafts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_mpk.models import Decoder, LayerKind, Span
from jax_mpk.models.drafts import Draft
from jax_mpk.models.parallel import devices_of

from ..own import StepModel
from ..served import run_model, tokenizer_of


def require_tree(model: Any, size: int) -> None:
    # A window is counted in slots, which within a tree are not positions.
    if size > 1 and (window := min((kind.window or size for kind in _kinds(model)), default=size)) < size:
        raise ValueError(
            f"A tree of {size} tokens is not supported with a sliding window of {window}: use a smaller tree."
        )


def _kinds(model: Any) -> Sequence[LayerKind]:
    """A model of the user's own shows them only as it runs."""
    if isinstance(model, Decoder):
        return model.config.layers
    kinds: list[LayerKind] = []
    if isinstance(model, StepModel):
        return kinds

    class Watched(Span):
        def seen_by(self, kind: LayerKind) -> Span:
            kinds.append(kind)
            return super().seen_by(kind)

    def run(model: Any, token: Any) -> None:
        run_model(model, token, Watched(*Span.causal(token[0], 1, 1, token)), model.empty_cache(1, 1))

    jax.eval_shape(run, model, np.zeros((1, 1), np.int32))
    return kinds


def require_draft(model: Any, draft: Any) -> None:
    if isinstance(draft, Draft):
        return draft.require_target(model)
    if not isinstance(draft, Decoder):
        raise TypeError(f"The draft must be a model from jax_mpk.load, not {type(draft).__name__}.")
    # Models of one family may pad their vocabularies to different sizes, so the tokenizers decide.
    if (tokenizer := tokenizer_of(model)) is not None and draft.tokenizer is not None:
        same = tokenizer.vocabulary == draft.tokenizer.vocabulary
    else:
        same = model.vocabulary == draft.vocabulary
    if not same:
        raise ValueError("The draft model has a different vocabulary: use one with the model's tokenizer.")
    if draft.devices not in (1, devices_of(model)):
        raise ValueError(
            f"The draft model is on {draft.devices} devices, and the model on {devices_of(model)}: "
            "load the draft on one, or on as many."
        )
    if draft.config.is_recurrent:
        raise ValueError(
            "A draft model with recurrent layers is not supported, since its state cannot take back "
            "a rejected draft token: use one with attention alone."
        )
