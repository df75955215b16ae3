"""Which models can speculate, and which can be their drafts."""

from __future__ import annotations

from typing import Any

from jax_mpk.models import Decoder
from jax_mpk.models.drafts import Draft
from jax_mpk.models.parallel import devices_of

from ..served import tokenizer_of


def require_tree(model: Any, size: int) -> None:
    # A window is counted in slots, which within a tree are not positions.
    kinds = model.config.layers if isinstance(model, Decoder) else ()
    if (window := min((kind.window or size for kind in kinds), default=size)) < size:
        raise ValueError(
            f"A tree of {size} tokens is not supported with a sliding window of {window}: use a smaller tree."
        )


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
