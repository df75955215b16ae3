"""The dimensions of real models."""

from __future__ import annotations

from typing import Any

from jax.typing import DTypeLike

from .decoder import Decoder
from .families import read_architecture
from .loading.checkpoint import build_abstract
from .loading.dtypes import float_dtype
from .quantisation.config import read_scheme
from .settings import Settings

_COLUMNS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
    "rope_theta",
    "tie_word_embeddings",
)


def _shape(*row: Any, **more: Any) -> dict[str, Any]:
    return dict(zip(_COLUMNS, row, strict=True)) | more


def _llama3(*sizes: int, tied: bool, factor: int) -> dict[str, Any]:
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 8192
    return _shape("llama", *sizes, 128_256, 131_072, 5e5, tied, rope_scaling=scaling)


_GRANITE = {
    "rms_norm_eps": 1e-5,
    "attention_multiplier": 1 / 128,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "logits_scaling": 16,
}
_OLMO3 = {
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 8192},
}
_PHI4_MINI = {
    "partial_rotary_factor": 0.75,
    # The published long factors differ from pair to pair, which takes the same work.
    "rope_scaling": {"rope_type": "longrope", "short_factor": [1] * 48, "long_factor": [32] * 48},
}


def _qwen35(model_type: str, *sizes: int, **more: Any) -> dict[str, Any]:
    return _shape(model_type, *sizes[:-1], 256, sizes[-1], 248_320, 262_144, 1e7, False, **more)


_LFM2 = {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}
_NANO = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}


def _gemma4(*sizes: int, **more: Any) -> dict[str, Any]:
    large = {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
    return (
        _shape("gemma4_text", *sizes, 262_144, 262_144, 1e6, True, final_logit_softcapping=30, **large) | more
    )


_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_GEMMA4_E4B = {
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 18,
}

# Each entry is the part of a config.json that decides the work in a step.
SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50_257},
    "smollm2-135m": _shape("llama", 30, 576, 9, 3, 64, 1536, 49_152, 8192, 1e5, True),
    "smollm2-360m": _shape("llama", 32, 960, 15, 5, 64, 2560, 49_152, 8192, 1e5, True),
    "qwen2.5-0.5b": _shape("qwen2", 24, 896, 14, 2, 64, 4864, 151_936, 32_768, 1e6, True),
    "qwen3-0.6b": _shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151_936, 40_960, 1e6, True),
    "gemma-3-1b": _shape(
        "gemma3_text", 26, 1152, 4, 1, 256, 6912, 262_144, 32_768, 1e6, True, sliding_window=512
    ),
    "llama-3.2-1b": _llama3(16, 2048, 32, 8, 64, 8192, tied=True, factor=32),
    "smollm2-1.7b": _shape("llama", 24, 2048, 32, 32, 64, 8192, 49_152, 8192, 1.3e5, True),
    "qwen3-1.7b": _shape("qwen3", 28, 2048, 16, 8, 128, 6144, 151_936, 40_960, 1e6, True),
    "gemma-2-2b": _shape("gemma2", 26, 2304, 8, 4, 256, 9216, 256_000, 8192, 1e4, True),
    "llama-3.2-3b": _llama3(28, 3072, 24, 8, 128, 8192, tied=True, factor=32),
    "qwen3-4b": _shape("qwen3", 36, 2560, 32, 8, 128, 9728, 151_936, 40_960, 1e6, True),
    "mistral-7b": _shape("mistral", 32, 4096, 32, 8, 128, 14_336, 32_000, 32_768, 1e4, False),
    "qwen2.5-7b": _shape("qwen2", 28, 3584, 28, 4, 128, 18_944, 152_064, 32_768, 1e6, False),
    "llama-3.1-8b": _llama3(32, 4096, 32, 8, 128, 14_336, tied=False, factor=8),
    "qwen3-8b": _shape("qwen3", 36, 4096, 32, 8, 128, 12_288, 151_936, 40_960, 1e6, False),
    "gemma-2-9b": _shape("gemma2", 42, 3584, 16, 8, 256, 14_336, 256_000, 8192, 1e4, True),
    "qwen3-14b": _shape("qwen3", 40, 5120, 40, 8, 128, 17_408, 151_936, 40_960, 1e6, False),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe", 48, 2048, 32, 4, 128, 6144, 151_936, 40_960, 1e6, False, norm_topk_prob=True
    ),
    "qwen3-32b": _shape("qwen3", 64, 5120, 64, 8, 128, 25_600, 151_936, 40_960, 1e6, False),
    "smollm3-3b": _shape("smollm3", 36, 2048, 16, 4, 128, 11_008, 128_256, 65_536, 5e6, True),
    "ministral-3-3b": _shape("ministral3", 26, 3072, 32, 8, 128, 9216, 131_072, 262_144, 1e6, True),
    "phi-4-mini": _shape("phi3", 32, 3072, 24, 8, 128, 8192, 200_064, 131_072, 1e4, True, **_PHI4_MINI),
    "olmo-3-7b": _shape("olmo3", 32, 4096, 32, 32, 128, 11_008, 100_278, 65_536, 5e5, False, **_OLMO3),
    "granite-3.3-8b": _shape("granite", 40, 4096, 32, 8, 128, 12_800, 49_159, 131_072, 1e7, True, **_GRANITE),
    "qwen3-vl-8b": _shape("qwen3_vl_text", 36, 4096, 32, 8, 128, 12_288, 151_936, 262_144, 5e6, False),
    "phi-4": _shape("phi3", 40, 5120, 40, 10, 128, 17_920, 100_352, 16_384, 2.5e5, False),
    "gpt-oss-20b": _shape(
        "gpt_oss", 24, 2880, 64, 8, 64, 2880, 201_088, 131_072, 1.5e5, False, num_local_experts=32
    ),
    "olmo-3-32b": _shape("olmo3", 64, 5120, 40, 8, 128, 27_648, 100_278, 65_536, 5e5, False, **_OLMO3),
    "lfm2-1.2b": _shape("lfm2", 16, 2048, 32, 8, 64, 12_288, 65_536, 128_000, 1e6, True, **_LFM2),
    "qwen3.5-27b": _qwen35("qwen3_5_text", 64, 5120, 24, 4, 17_408, linear_num_value_heads=48),
    "qwen3.5-35b-a3b": _qwen35("qwen3_5_moe_text", 40, 2048, 16, 2, 512),
    "nemotron-3-nano": _shape(
        "nemotron_h", 52, 2688, 32, 2, 128, 1856, 131_072, 262_144, 1e4, False, **_NANO
    ),
    "gemma-4-e4b": _gemma4(42, 2560, 8, 2, 256, 10_240, **_GEMMA4_E4B),
    "gemma-4-26b-a4b": _gemma4(30, 2816, 16, 8, 256, 2112, num_global_key_value_heads=2, **_GEMMA4_EXPERTS),
    "gemma-4-31b": _gemma4(60, 5376, 32, 16, 256, 21_504, num_global_key_value_heads=4),
    "llama-3.1-70b": _llama3(80, 8192, 64, 8, 128, 28_672, tied=False, factor=8),
    "mixtral-8x7b": _shape("mixtral", 32, 4096, 32, 8, 128, 14_336, 32_000, 32_768, 1e6, False),
}


def abstract_model(
    shape: str | dict[str, Any],
    dtype: DTypeLike = "bfloat16",
    *,
    quantize: str | None = None,
    devices: int = 1,
    **changes: Any,
) -> Decoder:
    """A model without weights, from a name in SHAPES or the contents of a config.json.

    Changes use config.json's keys: ``abstract_model("qwen3-32b", num_hidden_layers=1)``.
    """
    if isinstance(shape, str) and shape not in SHAPES:
        raise ValueError(f"There is no shape named {shape!r}, only {', '.join(SHAPES)}.")
    settings = Settings((SHAPES[shape] if isinstance(shape, str) else shape) | changes)
    return build_abstract(
        *read_architecture(settings), float_dtype(dtype), quantize, read_scheme(settings), devices
    )
