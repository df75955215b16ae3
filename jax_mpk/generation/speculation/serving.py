"""The learned draft that an engine runs. `generate` makes an engine for each call, so it is remembered."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import jax

from jax_mpk.models import load_mtp
from jax_mpk.models.drafts import Draft

from ..config import RunOptions


class _Served(NamedTuple):
    sources: list[weakref.ref[Any]]  # the arrays of the draft and of its target
    draft: Draft


_heads: weakref.WeakKeyDictionary[Any, Draft] = weakref.WeakKeyDictionary()  # by model
_served: weakref.WeakKeyDictionary[Draft, _Served] = weakref.WeakKeyDictionary()


def draft_of(model: Any, options: RunOptions) -> Any:
    if options.speculate != "mtp":
        return options.draft
    if model not in _heads:
        _heads[model] = load_mtp(model)
    return _heads[model]


def for_serving(model: Any, draft: Draft) -> Draft:
    """Its cheap form, which has a copy of the model's head."""
    arrays, known = jax.tree.leaves((model, draft)), _served.get(draft)
    if not (known and [id(source()) for source in known.sources] == list(map(id, arrays))):
        known = _served[draft] = _Served(list(map(weakref.ref, arrays)), draft.for_serving(model))
    return known.draft
