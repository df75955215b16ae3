"""A request's sampling options, over the checkpoint's own."""

from __future__ import annotations

import sys

from jax_mpk.generation import Engine, Sampling
from jax_mpk.models.loading.sampling_defaults import SamplingDefaults

from .errors import log
from .protocols import GenerationBody


def defaults_for(engine: Engine) -> SamplingDefaults:
    """The model's defaults. Those that the engine cannot follow are logged."""
    defaults: SamplingDefaults = getattr(engine.model, "sampling_defaults", SamplingDefaults())
    if ignored := defaults.ignored:
        log.warning("These settings of generation_config.json cannot be followed: %s.", ", ".join(ignored))
    return defaults


def sampling_of(body: GenerationBody, defaults: SamplingDefaults) -> Sampling:
    def option(name: str, otherwise: float) -> float:
        given = (getattr(body, name), getattr(defaults, name), otherwise)
        return next(value for value in given if value is not None)

    # As in generate, narrowing the choice asks for sampling. Many clients send a top_p of 1 unasked.
    narrows = (body.top_k or 0) > 0 or body.top_p not in (None, 1) or bool(body.min_p)
    samples = defaults.do_sample or narrows or body.temperature is not None
    top_k = int(option("top_k", 0))
    return Sampling(
        temperature=option("temperature", 1) if samples else 0,
        top_k=top_k if top_k > 0 else None,
        top_p=option("top_p", 1) or sys.float_info.min,  # 0 keeps the likeliest token
        min_p=option("min_p", 0),
        seed=None if body.seed is None else body.seed % 2**64,
        repetition_penalty=option("repetition_penalty", 1),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
    )
