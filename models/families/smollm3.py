"""SmolLM3: Llama with no rotary embedding in some layers."""

from __future__ import annotations

from dataclasses import replace

from ..decoder import MAX_LAYERS
from ..settings import Settings
from .llama import Llama, LlamaConfig, read_llama_config


class SmolLM3(Llama):
    model_types = ("smollm3",)
    is_shardable = True

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        settings = settings.over(
            max_position_embeddings=32_768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True
        )
        count = settings.integer("num_hidden_layers", most=MAX_LAYERS)
        period = settings.integer("no_rope_layer_interval", 4)
        # Despite its name, the list has 1 for a layer that rotates.
        rotates = settings.integers("no_rope_layers") or [(layer + 1) % period for layer in range(count)]
        if len(rotates) < count:
            settings.refuse("no_rope_layers", f"a list of {count}, each 0 or 1")
        windowed = settings.flag("use_sliding_window") and "sliding_window" in settings
        config = read_llama_config(settings, lambda layer: windowed and not rotates[layer])
        layers = (
            kind if rotates[at] else replace(kind, rotary=None) for at, kind in enumerate(config.layers)
        )
        return replace(config, layers=tuple(layers), mlp_bias=settings.flag("mlp_bias"))
