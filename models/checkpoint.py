"""Loads a Hugging Face checkpoint as a Flax model. Nothing is unpickled, and none of its code is run."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax.typing import DTypeLike

from . import weights
from .decoder import Decoder
from .errors import CheckpointError
from .families import read_architecture
from .files import Files
from .memory import shortage, size_in_bytes
from .prequantised import refuse_quantisation_files
from .quantisation import require_format
from .sampling_defaults import SamplingDefaults
from .settings import Settings
from .tensors import list_tensors
from .tokenizer import Tokenizer

DTYPES = ("float32", "bfloat16", "float16")


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    *,
    quantize: str | None = None,
    revision: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Decoder:
    """Loads a checkpoint onto the first device, with its tokenizer, stop tokens and sampling defaults.

    Args:
        name_or_folder: a folder, or a name on the Hugging Face hub.
        dtype: float32, bfloat16 or float16. By default, the checkpoint's own.
        quantize: "int8", "fp8" or "int4", to hold the matrices in that format. They compute in dtype.
            "lossless" packs bfloat16 matrices in about 12 bits, and changes no weight.
        revision: a branch, tag or commit on the hub.
        on_progress: called after each tensor with the bytes loaded and the bytes in all.

    Raises:
        CheckpointError: with one sentence that names the cause.
    """
    chosen = None if dtype is None else float_dtype(dtype)
    require_format(quantize)
    files = Files(name_or_folder, revision)
    settings = files.settings("config.json", required=True)
    family, config = read_architecture(settings)
    refuse_quantisation_files(files)
    chosen = _declared_dtype(settings) if chosen is None else chosen

    # Whatever can be refused is refused before the weights are downloaded.
    model = family.abstract(config, jnp.bfloat16 if chosen is None else chosen, quantize)
    _require_room(files.name, model)
    tokenizer = Tokenizer.read(files)
    generation = files.settings("generation_config.json")
    stop_tokens = _stop_tokens(generation, settings, tokenizer, config.vocabulary)

    named = weights.strip_prefix(model, family.arrange(list_tensors(files), config))
    files.warn_of_hub_failure()
    if chosen is None:
        largest = max(named.values(), key=lambda tensor: math.prod(tensor.shape), default=None)
        chosen = largest.dtype if largest else model.dtype
    if config.tied and weights.has_own_head(model, named):
        message = f"{files.name} says that its head is tied, but stores a different one, which is used."
        warnings.warn(message, stacklevel=2)
        config = replace(config, tied=False)
    if (config, chosen) != (model.config, model.dtype):
        model = family.abstract(config, chosen, quantize)
        _require_room(files.name, model)

    weights.fill(model, named, on_progress or (lambda done, total: None))
    model.tokenizer, model.stop_tokens = tokenizer, stop_tokens
    model.sampling_defaults = SamplingDefaults.read(generation)
    return model


def load_abstract(
    name_or_folder: str | os.PathLike[str], dtype: DTypeLike | None = None, *, quantize: str | None = None
) -> Decoder:
    """A checkpoint's model with shapes in place of weights. Reads no weights and no tokenizer."""
    files = Files(name_or_folder)
    settings = files.settings("config.json", required=True)
    family, config = read_architecture(settings)
    refuse_quantisation_files(files)
    files.warn_of_hub_failure()
    chosen = _declared_dtype(settings) if dtype is None else dtype
    return family.abstract(config, float_dtype("bfloat16" if chosen is None else chosen), quantize)


def float_dtype(dtype: DTypeLike) -> jnp.dtype:
    try:
        if jnp.dtype(dtype).name in DTYPES:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")


def _declared_dtype(settings: Settings) -> jnp.dtype | None:
    for key in ("dtype", "torch_dtype"):
        name = str(settings.values.get(key)).removeprefix("torch.")
        if name in DTYPES:
            return jnp.dtype(name)
    return None


def _require_room(name: str, model: Decoder) -> None:
    if problem := shortage(size_in_bytes(model)):
        cure = "a smaller model" if model.quantize == "int4" else "quantised weights or a smaller model"
        if model.dtype.itemsize > 2 and not model.quantize:
            cure = f"bfloat16, {cure}"
        raise CheckpointError(f"{name} in {model.quantize or model.dtype.name} {problem}: use {cure}.")


def _stop_tokens(
    generation: Settings, config: Settings, tokenizer: Tokenizer | None, limit: int
) -> tuple[int, ...]:
    """Every end token that the checkpoint names: fine-tunes often update only one of the three files."""
    sources = (generation, config, config.section("text_config"))
    ids = [token for source in sources for token in source.token_ids("eos_token_id")]
    if tokenizer is not None and tokenizer.end_token is not None:
        ids.append(tokenizer.end_token)
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < limit)
