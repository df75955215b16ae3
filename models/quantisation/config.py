"""Reads how a checkpoint says that it was quantised, wherever it says so, and refuses other schemes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..loading.files import Files
from ..settings import Settings
from .config_keys import ANY, KEYS, require_known
from .methods import METHODS
from .methods.common import key_in_use, refuse_scheme, word
from .schemes import Rule, Scheme

# What `quantize` takes for random weights in a checkpoint's format, as each is usually published.
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
PUBLISHED: dict[str, dict[str, Any]] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq": _GPTQ,
    "gptq-ordered": _GPTQ | {"desc_act": True},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}

# The second is MLX's spelling, and the third is that of early compressed-tensors.
_CONFIG_KEYS = ("quantization_config", "quantization", "compression_config")
_UNNAMED = "an unnamed method"

# Each file, and the method if the file names none.
_FILES = {
    "hf_quant_config.json": "ModelOpt",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
    "quantization_config.json": _UNNAMED,
    "quantization_map.json": "Quanto",
    "quanto_qmap.json": "Quanto",
    "quant_model_description.json": "ModelSlim",
}

_EXPERTS = re.compile(r".*\.experts\.")


def read_scheme(config: Settings, files: Files | None = None) -> Scheme | None:
    """None for a checkpoint that is not quantised.

    Its first declaration decides. The others are read too, since a maker may put an option in only one.
    """
    first = None
    for declared, usual_method in _declarations(config, files):
        usual_method = "ModelOpt" if "quant_algo" in declared else usual_method
        scheme = _read(declared, first.name if first and usual_method != "ModelOpt" else usual_method)
        first = first or scheme
        if scheme.has_fp8_kv_scales:
            first = replace(first, has_fp8_kv_scales=True)
    return first


def _declarations(config: Settings, files: Files | None) -> Iterator[tuple[Settings, str]]:
    for settings in (config, config.section("text_config")):
        yield from ((settings.section(key), _UNNAMED) for key in _CONFIG_KEYS if settings.values.get(key))
    if files is None:
        return
    for file, usual_method in _FILES.items():
        declared = files.settings(file)
        if file == "hf_quant_config.json" and "quantization" in declared:
            require_known(declared, {"quantization": ANY, "producer": ANY})
            declared = declared.section("quantization")
        # ModelOpt writes its file with nulls for a model that it left as it was.
        if any(declared.values.values()):
            yield declared, usual_method


def published_scheme(name: str, has_experts: bool) -> Scheme:
    rules = _read(Settings(PUBLISHED[name]), name).rules
    if name == "mxfp4" and has_experts:  # as in gpt-oss
        rules = (Rule(_EXPERTS, rules[-1].storage),)
    return Scheme(name, "quantize", rules)


def _read(declared: Settings, usual_method: str) -> Scheme:
    method = str(declared.values.get(key_in_use(declared, "quant_method", "method")) or usual_method)
    name = method.lower().replace("_", "-")
    if name.startswith("modelopt-") and "quant_algo" in declared:  # such as vLLM's modelopt_fp4
        name = "modelopt"
    if name not in METHODS:
        refuse_scheme(declared, declared.values.get("quant_algo") or method)
    rules = tuple(METHODS[name](declared))
    require_known(declared, KEYS[name])
    return Scheme(name, declared.source, rules, _has_fp8_kv_cache(declared))


def _has_fp8_kv_cache(declared: Settings) -> bool:
    if "quantization" in declared:
        declared = declared.section("quantization")
    scheme = declared.values.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        return (scheme.get("type"), scheme.get("num_bits", 8)) == ("float", 8)
    # "static" is the FP8 method's own word.
    return str(scheme).lower() in ("fp8", "static") or word(declared, "", "kv_cache_quant_algo") == "fp8"
