"""Loads a Hugging Face checkpoint as a Flax model. Nothing is unpickled, and none of its code is run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from ..decoder import Config, Decoder
from ..drafts.layouts import is_draft
from ..errors import CheckpointError
from ..families import read_architecture
from ..parallel import first_devices, require_count
from ..quantisation.config import PUBLISHED, published_scheme, read_scheme
from ..quantisation.formats import require_format
from ..quantisation.schemes import Scheme
from ..settings import Settings
from ..tokenizer import Tokenizer
from .adapters import Adaptation, Adapter, find_sources
from .drafts import load_abstract_draft, load_draft
from .dtypes import declared_dtype, float_dtype, require_room, stored_dtype
from .kv_scales import add_kv_scales, fill_kv_scales
from .matching import has_own_head, strip_prefix
from .quantising import assign_formats
from .sampling_defaults import SamplingDefaults, warn_of_unsupported
from .tensors import Tensor, list_tensors
from .token_bans import TokenBans
from .weights import fill


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    devices: int = 1,
) -> Any:
    """Loads a checkpoint onto the first devices, with its tokenizer, stop tokens and sampling defaults.

    It gives a `Decoder`, or a `Draft` for a DFlash, DSpark or EAGLE-3 checkpoint. A draft is never split.

    Args:
        name_or_folder: a folder, or a name on the Hugging Face hub. If it holds a PEFT LoRA adapter, that
            is applied: to the weights beside it, or else to the base model that it names.
        adapter: the folder or the name of a PEFT LoRA adapter to apply.
        dtype: float32, bfloat16 or float16. By default, the checkpoint's own.
        quantize: "int8", "fp8" or "int4", to hold the matrices in that format. They compute in dtype.
            "lossless" packs bfloat16 matrices in about 12 bits, and changes no weight.
            Matrices that the checkpoint holds quantised stay as they are.
        revision: a branch, tag or commit on the hub.
        on_progress: called after each tensor with the bytes loaded and the bytes in all.
        devices: how many share the model, each with some of its heads, hidden units and vocabulary.

    Raises:
        CheckpointError: with one sentence that names the cause.
        ValueError: if there are too few devices, or the model cannot be split among so many.
    """
    chosen = None if dtype is None else float_dtype(dtype)
    if str(quantize).partition("+")[0] in PUBLISHED:
        raise ValueError(
            f"{quantize} is a format of checkpoints: load one that has it, and leave quantize out."
        )
    require_format(quantize)
    require_count(devices)
    first_devices(devices)
    files, lora = find_sources(name_or_folder, revision, adapter)
    settings, on_progress = files.config(), on_progress or (lambda done, total: None)
    if _is_draft(settings, lora):
        return load_draft(files, settings, chosen, quantize, on_progress)
    family, config = read_architecture(settings)
    scheme = read_scheme(settings, files)
    chosen = declared_dtype(settings) if chosen is None else chosen

    # Whatever can be refused is refused before the weights are downloaded.
    model = build_abstract(
        family, config, jnp.bfloat16 if chosen is None else chosen, quantize, scheme, devices
    )
    require_room(files.name, model)
    adaptation = lora and Adaptation(lora, model)
    vocabulary = (adaptation.config(config) if adaptation else config).vocabulary
    text_files = lora.over(files) if lora else files
    tokenizer = Tokenizer.read(text_files)
    generation = text_files.settings("generation_config.json")
    stop_tokens = _stop_tokens(generation, settings, tokenizer, vocabulary)
    # As in transformers, config.json stands in for a generation_config.json that is missing.
    rules = generation if generation.values else settings.text_model().changed(**settings.values)
    token_bans = TokenBans.read(rules, vocabulary)
    warn_of_unsupported(rules)

    stored = list_tensors(files)
    tensors = scheme.gather(stored, model.unused_tensors) if scheme else stored
    named = strip_prefix(model, family.arrange(tensors, config))
    for source in {files, lora.files if lora else files}:
        source.warn_of_hub_failure()
    if chosen is None:
        chosen = stored_dtype(named)
    if config.tied and has_own_head(model, named):
        message = f"{files.name} says that its head is tied, but stores a different one, which is used."
        warnings.warn(message, stacklevel=2)
        config = replace(config, tied=False)
    if adaptation:
        config, named = adaptation.config(config), adaptation.tensors(config, named)
    if scheme or (config, chosen) != (model.config, model.dtype):
        model = build_abstract(family, config, chosen, quantize, scheme, devices, named)
    if adaptation:
        adaptation.attach(model)
    require_room(files.name, model)

    fill(model, named, on_progress)
    if scheme and scheme.has_fp8_kv_scales:
        fill_kv_scales(model, stored)
    model.tokenizer, model.stop_tokens, model.origin = tokenizer, stop_tokens, files.origin
    model.sampling_defaults, model.token_bans = SamplingDefaults.read(generation), token_bans
    return model


def load_abstract(
    name_or_folder: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    devices: int = 1,
) -> Any:
    """A checkpoint's model with shapes in place of weights. Of weights, it fetches only an adapter's."""
    files, lora = find_sources(name_or_folder, None, adapter)
    settings = files.config()
    files.warn_of_hub_failure()
    chosen = declared_dtype(settings) if dtype is None else dtype
    chosen = float_dtype("bfloat16" if chosen is None else chosen)
    if _is_draft(settings, lora):
        return load_abstract_draft(settings, chosen, quantize)
    family, config = read_architecture(settings)
    scheme = read_scheme(settings, files)
    model = build_abstract(family, config, chosen, quantize, scheme, devices)
    if lora:
        adaptation = Adaptation(lora, model)
        if (config := adaptation.config(config)) != model.config:
            model = build_abstract(family, config, chosen, quantize, scheme, devices)
        adaptation.attach(model)
    return model


def _is_draft(settings: Settings, lora: Adapter | None) -> bool:
    if is_draft(settings) and lora:
        raise CheckpointError(
            f"A learned draft takes no adapter: give {lora.name} to the model that it serves."
        )
    return is_draft(settings)


def build_abstract(
    family: type[Decoder],
    config: Config,
    dtype: DTypeLike,
    quantize: str | None,
    scheme: Scheme | None,
    devices: int = 1,
    stored: dict[str, Tensor] | None = None,
) -> Decoder:
    """`quantize` is for the matrices that the scheme leaves alone. It may name one, as in "awq+int4"."""
    name, _, rest = str(quantize).partition("+")
    if name in PUBLISHED:
        quantize, scheme = rest or None, published_scheme(name, has_experts=config.routing is not None)
    require_format(quantize)
    model = family.abstract(config, dtype, devices, is_quantised=bool(quantize or scheme))
    if quantize or scheme:
        assign_formats(model, quantize, scheme, stored)
    if scheme and scheme.has_fp8_kv_scales:
        add_kv_scales(model)
    return model


def _stop_tokens(
    generation: Settings, config: Settings, tokenizer: Tokenizer | None, limit: int
) -> tuple[int, ...]:
    """Every end token that the checkpoint names: fine-tunes often update only one of the three files."""
    sources = (generation, config, config.section("text_config"))
    ids = [token for source in sources for token in source.token_ids("eos_token_id")]
    if tokenizer is not None and tokenizer.end_token is not None:
        ids.append(tokenizer.end_token)
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < limit)
