"""Which of the engine's options a StepModel can follow."""

from __future__ import annotations

from ..config import EngineConfig


def require_options(config: EngineConfig) -> None:
    refused = {
        "kv_cache_dtype": (config.kv_cache_dtype, "give it a cache of that dtype yourself"),
        "step_tokens": (config.step_tokens, "leave prefill to XLA"),
        "A draft": (config.draft is not None or config.speculate == "mtp", 'use speculate="lookup"'),
    }
    for name, (is_asked, cure) in refused.items():
        if is_asked:
            raise ValueError(f"{name} is not supported for a StepModel, whose cache is its own: {cure}.")
