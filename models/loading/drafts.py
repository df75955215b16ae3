"""Loads a draft from a checkpoint of its own, or from within its target's."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..drafts import Draft, DraftConfig
from ..drafts.layouts import read_draft
from ..drafts.mtp import Mtp, MtpConfig
from ..errors import CheckpointError
from ..families.hybrid import PREDICTOR_TENSORS
from ..families.qwen3_5 import Qwen35
from ..quantisation.config import read_scheme
from ..quantisation.formats import FORMATS
from ..quantisation.schemes import Scheme
from ..settings import Settings
from .dtypes import declared_dtype, require_room, stored_dtype
from .files import Files
from .matching import strip_prefix
from .quantising import assign_formats
from .tensors import StoredTensor, Tensor, list_tensors
from .weights import fill

_MASK_FILE = "mask_embedding.pt"


def load_draft(
    files: Files,
    settings: Settings,
    dtype: jnp.dtype | None,
    quantize: str | None,
    on_progress: Callable[[int, int], None],
) -> Draft:
    kind, config = read_draft(settings)
    scheme = read_scheme(settings, files)
    if files.find(_MASK_FILE):
        raise CheckpointError(
            f"{files.name} keeps its mask's embedding in {_MASK_FILE}, which is not supported."
        )
    stored = list_tensors(files)
    files.warn_of_hub_failure()
    tensors = scheme.gather(stored, kind.unused_tensors) if scheme else stored
    tensors = {re.sub(r"\bmidlayer\.", "layers.0.", key): tensor for key, tensor in tensors.items()}
    config = replace(
        config,
        has_embedding=any(key.endswith("embed_tokens.weight") for key in tensors),
        has_head=config.has_head or any(re.search(r"(^|\.)lm_head\.weight$", key) for key in tensors),
    )
    dtype = declared_dtype(settings) if dtype is None else dtype
    draft = kind.abstract(config, stored_dtype(_floats(tensors)) if dtype is None else dtype)
    offsets = None if draft.d2t is None else _read_offsets(stored, config)
    _fill(draft, files.name, tensors, quantize, scheme, on_progress)
    if draft.d2t is not None:
        draft.d2t.set_value(jax.device_put(offsets))
    return draft


def load_abstract_draft(settings: Settings, dtype: jnp.dtype, quantize: str | None) -> Draft:
    """It shares whatever tables of its target's it can."""
    kind, config = read_draft(settings)
    draft = kind.abstract(config, dtype)
    assign_formats(draft, quantize, read_scheme(settings))
    return draft


def load_mtp(model: Any) -> Draft:
    """The head for multi-token prediction in a loaded model's checkpoint, in that model's dtype and format.

    Raises:
        CheckpointError: if there is none.
    """
    if not isinstance(model, Qwen35):
        raise CheckpointError(
            f"Only Qwen3.5 has an MTP head that is supported, and this model is a {type(model).__name__}: "
            "give a draft instead."
        )
    if model.origin.name is None:
        raise CheckpointError("This model was not loaded from a checkpoint, so it has no MTP head.")
    files = Files(model.origin.name, model.origin.revision)
    scheme, stored = read_scheme(files.config(), files), list_tensors(files)
    tensors = scheme.gather(stored, model.unused_tensors) if scheme else stored
    own = {key: tensor for key, tensor in tensors.items() if re.search(PREDICTOR_TENSORS, key)}
    if not own:
        raise CheckpointError(
            f"{files.name} has no MTP head: none of its tensors is named mtp.*, as happens when "
            "transformers saves a model. Use the original checkpoint, or give a draft instead."
        )
    config: Any = model.config
    draft, quantize = Mtp.abstract(MtpConfig.of(config), model.dtype), str(model.quantize).rpartition("+")[2]
    is_rounded = quantize in FORMATS and not (scheme and model.quantize == scheme.name)
    _fill(draft, files.name, own, quantize if is_rounded else None, scheme, lambda done, total: None)
    return draft


def _fill(
    draft: Draft,
    name: str,
    tensors: dict[str, Tensor],
    quantize: str | None,
    scheme: Scheme | None,
    on_progress: Callable[[int, int], None],
) -> None:
    named = strip_prefix(draft, tensors)
    assign_formats(draft, quantize, scheme, named)
    require_room(name, draft)
    fill(draft, named, on_progress)


def _floats(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if not re.search(Draft.unused_tensors, key)}


def _read_offsets(stored: Mapping[str, StoredTensor], config: DraftConfig) -> np.ndarray:
    rows = config.draft_vocabulary
    tensor = next((tensor for key, tensor in stored.items() if key.rpartition(".")[2] == "d2t"), None)
    if tensor is None or tensor.shape != (rows,) or tensor.format not in ("I32", "I64"):
        raise CheckpointError(f"A draft_vocab_size of {rows} needs a tensor d2t of as many integers.")
    offsets = tensor.read_as_stored()
    tokens = offsets + np.arange(rows)
    if tokens.min() < 0 or tokens.max() >= config.vocabulary:
        raise CheckpointError(
            f"d2t leads outside the vocabulary of {config.vocabulary:,}: entry i must be its token less i."
        )
    return offsets.astype(np.int32)
