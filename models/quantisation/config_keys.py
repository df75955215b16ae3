"""The keys that a quantisation config may hold. Any other might change the model, so it is refused."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from ..errors import CheckpointError
from ..settings import Settings

# A table gives each key one of: ANY; a tuple of the values that are safe; a table for the object that
# it holds; or `Each`. A null sets nothing, so it is safe under any key.
Keys = dict[str, Any]
ANY = None
_OFF: tuple[Any, ...] = (False, "", [], {})


@dataclass(frozen=True)
class Each:
    """For an object whose keys are names, such as those of modules."""

    keys: Keys


def _any(names: str) -> Keys:
    return dict.fromkeys(names.split(), ANY)


# Makers write each other's formats, so the harmless keys are the same for every method.
_PROVENANCE = _any(
    "autoround_version meta model_file_base_name model_name_or_path producer provider torch_dtype"
)
# How the stored numbers were found.
_CALIBRATION = _any(
    """act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset
    enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps
    hyb_act iters low_gpu_mem_usage lr minmax_lr model_free model_seqlen module_name_preceding_first_block mse
    n_samples nsamples pad_token_id scale_dtype seqlen tokenizer train_bs true_sequential use_quant_input"""
)
# Which kernels another runtime should use.
_KERNELS = _any(
    """backend dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length
    modules_to_fuse run_compressed use_cuda_fp16 use_exllama use_optimized_inference"""
)
# Which matrices are quantised. The stored tensors have the last word.
_MODULES = _any(
    """block_name_to_quantize exclude_modules ignore ignored_layers inside_layer_modules lm_head
    modules_in_block_to_quantize modules_to_convert modules_to_not_convert quant_block_list
    to_quant_block_names"""
)
_NUMBERS = _any(
    """actorder block_structure dynamic group_size num_bits observer observer_kwargs scale_dtype strategy
    symmetric type zp_dtype"""
)
# Activations keep the model's dtype, and by default so does the KV cache. That only leaves out a rounding.
_ACTIVATIONS = _any(
    """act_bits act_data_type act_dynamic act_group_size act_per_tensor act_sym activation_scale_ub
    activation_scheme kv_cache_quant_algo static_attention_dtype static_attention_granularity static_kv_dtype
    static_kv_granularity"""
) | {
    "activation": _any("attention global_scales mlp mode recipe"),
    "attention_input_activations": {"input_activations": _NUMBERS, "targets": ANY},
    "kv_cache_scheme": _NUMBERS,
}
# These change the model, but some makers write them even when they are not in use.
_UNUSED = dict.fromkeys(
    ("adapter", "awq_gemm_checkpoint", "pre_quant_scale", "rotation", "rotation_config", "rotation_configs"),
    _OFF,
)
_HARMLESS = _PROVENANCE | _CALIBRATION | _KERNELS | _MODULES | _ACTIVATIONS | _UNUSED
_COMMON = _HARMLESS | _any("method quant_method")

_INTEGERS = _any("bits desc_act group_size q_group_size static_groups sym w_bit")
_MODULE = _HARMLESS | _INTEGERS | _any("data_type fallback foem gptaq hessian")
_PACKED = _COMMON | _INTEGERS | _any("checkpoint_format format pack_dtype data_type")
_PACKED |= {"dynamic": Each(_MODULE)}

_GROUP = _any("format targets") | {
    "weights": _NUMBERS | {"dynamic": _OFF},
    "input_activations": _NUMBERS,
    "output_activations": _NUMBERS,
}
_FP8 = _any("fmt group_size weight_block_size weight_per_tensor") | {
    "bits": (8,),
    "data_type": ("fp", "fp8", "fp8_e4m3", "block_fp8"),
    "expert_dtype": ("fp8",),
    "extra_config": Each(_ACTIVATIONS | {"bits": (16, 32), "data_type": ANY, "group_size": ANY, "sym": ANY}),
    "scale_fmt": ("float", "ue8m0"),
    "sym": (True,),
}
_ALGORITHM = _any("group_size quant_algo") | {"has_zero_point": _OFF, "pre_quant_scale": _OFF}
_MODELOPT = _COMMON | _ALGORITHM | {"config_groups": Each(_GROUP), "quantized_layers": Each(_ALGORITHM)}
_MODELOPT |= _any(
    "kv_cache_deployment_supported kv_cache_quantized_layers kv_cache_schema_version quant_type"
)
_SPARSITY = _any("format global_sparsity ignore registry_requires_subclass sparsity_structure targets")

KEYS: dict[str, Keys] = {
    "awq": _PACKED | _any("version zero_point"),
    "gptq": _PACKED | _any("is_marlin_format"),
    "auto-round": _COMMON | _INTEGERS | _any("data_type packing_format") | {"extra_config": Each(_MODULE)},
    "fp8": _COMMON | _FP8,
    "fbgemm-fp8": _COMMON | _FP8,
    "modelopt": _MODELOPT | {"quantization": _MODELOPT},
    "mxfp4": _COMMON,
    "compressed-tensors": _COMMON
    | _any("format global_compression_ratio quantization_status version")
    | {"config_groups": Each(_GROUP), "sparsity_config": _SPARSITY, "transform_config": _OFF},
}


def require_known(declared: Settings, keys: Keys) -> None:
    for key, value in declared.values.items():
        known = keys.get(key, ())
        if value is None or known is ANY:
            continue
        if isinstance(known, tuple):
            if value not in known:
                raise CheckpointError(
                    f"{declared.source} sets {key:.80} to {json.dumps(value, ensure_ascii=False):.80}, which "
                    "may change the model and is not supported: use the original, or a copy made without it."
                )
        elif isinstance(known, Each):
            named = declared.section(key)
            for name in named.values:
                require_known(named.section(name), known.keys)
        elif isinstance(value, dict):  # and not the name of a preset
            require_known(declared.section(key), known)
