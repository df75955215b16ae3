"""How a checkpoint's generation_config.json asks to be sampled."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..settings import Settings
from .token_bans import has_other_biases

_HUGE = 1e30
_USUAL_TOP_K = 50  # transformers assumes it, and so leaves it out of the files that it saves
_RANGES: dict[str, Callable[[Any], bool]] = {
    "temperature": lambda x: 0 <= x < _HUGE,
    "top_k": lambda x: -1 <= x < _HUGE and x == int(x),
    "top_p": lambda x: 0 <= x <= 1,
    "min_p": lambda x: 0 <= x <= 1,
    "repetition_penalty": lambda x: 0 < x < _HUGE,
}
# Settings that change which tokens transformers chooses, with the values at which they do nothing.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "forced_decoder_ids": [],
    "force_words_ids": [],
    "constraints": [],
    "token_healing": False,
    "watermarking_config": None,
    "stop_strings": [],
    "max_time": None,
}


@dataclass(frozen=True)
class SamplingDefaults:
    """For what a request to the server leaves unset. `generate` and `Chat` do not use these."""

    do_sample: bool = False  # without it, the text is greedy
    temperature: float | None = None
    top_k: int | None = None  # 0 or less keeps every token
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignored: tuple[str, ...] = ()  # the settings that cannot be followed, each with its value

    @staticmethod
    def read(settings: Settings) -> SamplingDefaults:
        """Refuses nothing, since a model loads and generates without these."""
        given = {key: value for key, value in settings.values.items() if value is not None}
        usable = {
            key: given[key]
            for key, holds in _RANGES.items()
            if type(given.get(key)) in (int, float) and holds(given[key])
        }
        if given.get("do_sample") in (True, False):
            usable["do_sample"] = bool(given["do_sample"])
        if "top_k" in usable:
            usable["top_k"] = int(usable["top_k"])
        elif usable.get("do_sample") and "top_k" not in settings.values:
            usable["top_k"] = _USUAL_TOP_K
        odd = [key for key in ("do_sample", *_RANGES) if key in given and key not in usable]
        return SamplingDefaults(**usable, ignored=_spelled(settings, [*odd, *_unsupported(settings)]))


def warn_of_unsupported(settings: Settings) -> None:
    if keys := _unsupported(settings):
        listed = ", ".join(_spelled(settings, keys))
        message = f"These settings of {settings.source} are not followed, so the text may differ: {listed}."
        warnings.warn(message, stacklevel=3)


def _unsupported(settings: Settings) -> list[str]:
    keys = [key for key, idle in _UNSUPPORTED.items() if settings.values.get(key) not in (None, idle)]
    return [*keys, "sequence_bias"] if has_other_biases(settings) else keys


def _spelled(settings: Settings, keys: list[str]) -> tuple[str, ...]:
    return tuple(f"{key}={json.dumps(settings.values[key])[:40]}" for key in keys)
