"""The model families. Every Decoder subclass in this folder is found by its model_types."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from ..decoder import Config, Decoder
from ..errors import CheckpointError
from ..settings import Settings
from .model_settings import ModelSettings


@functools.cache
def families() -> dict[str, type[Decoder]]:
    found: dict[str, type[Decoder]] = {}
    for file in pkgutil.iter_modules(__path__):
        for value in vars(importlib.import_module(f"{__name__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Decoder):
                found |= dict.fromkeys(value.model_types, value)
    return dict(sorted(found.items()))


def read_architecture(settings: Settings) -> tuple[type[Decoder], Config]:
    """The family and the dimensions that a config.json describes."""
    if "model_type" not in settings:
        settings.refuse("model_type", "one of " + ", ".join(families()))
    model_type = settings.values["model_type"]
    if not isinstance(model_type, str) or model_type not in families():
        raise CheckpointError(
            f"The architecture {model_type!r} is not supported, only {', '.join(families())}."
        )
    family = families()[model_type]
    settings = ModelSettings(settings.values, settings.source)
    for own in (settings, settings.section("text_config")):
        if not own.flag("is_causal", True):
            own.refuse("is_causal", "true in a model that generates text")
    return family, family.read_config(settings)
