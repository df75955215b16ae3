"""Matches a checkpoint's tensors to a model's parameters, by name and by shape."""

from __future__ import annotations

import re
from collections import Counter

from ..errors import CheckpointError
from ..quantisation.tensors import QuantisedTensor
from .parameters import Loadable, Wanted, embedding_name, wanted_parameters
from .stacking import stack_experts
from .tensors import StoredTensor, Tensor
from .views import View

HEAD = "lm_head.weight"


def strip_prefix(model: Loadable, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Names the tensors as the model does, without what wrappers add ("model.", "_orig_mod.model.", ...)."""
    used = {key: tensor for key, tensor in stored.items() if not re.search(model.unused_tensors, key)}
    for key, tensor in used.items():
        if isinstance(tensor, View) and isinstance(tensor.stored, QuantisedTensor):
            used[key] = tensor.stored.transposed(tensor.select)
    tensors, wanted = stack_experts(used), wanted_parameters(model)
    votes = Counter(key.removesuffix(name) for key in tensors for name in wanted if key.endswith(name))
    prefix = max(votes, key=votes.__getitem__, default="")
    named: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        name = HEAD if key.endswith(HEAD) else key.removeprefix(prefix)
        if name in named:
            raise CheckpointError(f"The checkpoint holds {name} twice, as {named[name].key} and {key}.")
        named[name] = tensor
    return named


def has_own_head(model: Loadable, named: dict[str, Tensor]) -> bool:
    """Whether a head is stored that is not a copy of the embedding."""
    embedding, head = named.get(embedding_name(model, wanted_parameters(model))), named.get(HEAD)
    if isinstance(embedding, StoredTensor) and isinstance(head, StoredTensor):
        return not head.equals(embedding)
    return embedding is not None and isinstance(head, QuantisedTensor)


def match(model: Loadable, named: dict[str, Tensor]) -> list[tuple[Wanted, Tensor]]:
    """Each parameter with its tensor. Raises CheckpointError unless all of both are paired."""
    wanted, named = wanted_parameters(model), dict(named)
    if model.config.tied and HEAD in named:
        named.setdefault(embedding_name(model, wanted), named.pop(HEAD))
    _require_match(wanted, named)
    return [(want, named[name]) for name, want in wanted.items()]


def _require_match(wanted: dict[str, Wanted], named: dict[str, Tensor]) -> None:
    shared = [name for name in wanted if name in named]
    for name in shared:
        _ = named[name].dtype  # a quantised checkpoint is better named as such than by its odd shapes
    faults = {
        "missing": [name for name in wanted if name not in named],
        "unexpected": [
            tensor.key for name, tensor in named.items() if name not in wanted and not _is_optional(tensor)
        ],
        "wrong shape": [
            f"{named[name].key} is {list(named[name].shape)} instead of {list(wanted[name].stored_shape)}"
            for name in shared
            if named[name].shape != wanted[name].stored_shape
        ],
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault}: {', '.join(keys)}" for fault, keys in faults.items() if keys)
        is_headless = listed == f"missing: {HEAD}"
        cure = ": set tie_word_embeddings if the embedding serves as the head" if is_headless else ""
        raise CheckpointError(f"The weights do not match config.json ({listed}){cure}.")


def _is_optional(tensor: Tensor) -> bool:
    return isinstance(tensor, StoredTensor) and tensor.is_optional
