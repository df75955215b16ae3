"""Which models can speculate, and which can be their drafts."""

from __future__ import annotations

from typing import Any

from jax_mpk.models import Decoder


def require_tree(model: Any, size: int) -> None:
    if size > 1 and not isinstance(model, Decoder):
        raise TypeError(f"Speculation needs a model from jax_mpk.load, not {type(model).__name__}.")
    if size > 1 and model.config.is_recurrent:
        raise ValueError(
            "Speculation is not supported for a model with recurrent layers, whose state cannot take back "
            "a rejected draft token: feed one token a step."
        )
    # A window is counted in slots, which within a tree are not positions.
    if size > 1 and (window := min(kind.window or size for kind in model.config.layers)) < size:
        raise ValueError(
            f"A tree of {size} tokens is not supported with a sliding window of {window}: use a smaller tree."
        )


def require_draft(model: Any, draft: Decoder) -> None:
    if not isinstance(draft, Decoder):
        raise TypeError(f"The draft must be a model from jax_mpk.load, not {type(draft).__name__}.")
    # Models of one family may pad their vocabularies to different sizes, so the tokenizers decide.
    if model.tokenizer is not None and draft.tokenizer is not None:
        same = model.tokenizer.vocabulary == draft.tokenizer.vocabulary
    else:
        same = model.config.vocabulary == draft.config.vocabulary
    if not same:
        raise ValueError("The draft model has a different vocabulary: use one with the model's tokenizer.")
    if draft.devices not in (1, model.devices):
        raise ValueError(
            f"The draft model is on {draft.devices} devices, and the model on {model.devices}: "
            "load the draft on one, or on as many."
        )
    if draft.config.is_recurrent:
        raise ValueError(
            "A draft model with recurrent layers is not supported, since its state cannot take back "
            "a rejected draft token: use one with attention alone."
        )
