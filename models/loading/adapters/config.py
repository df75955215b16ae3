"""adapter_config.json. Each of its options is followed, or has no bearing on the logits, or is refused."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ...errors import CheckpointError
from ...settings import Settings
from ..other_formats import MERGE

_FOLLOWED = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
# These describe the training, or what the tensors show anyway.
_WITHOUT_BEARING = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "megatron_core", "merge_weights"),
    *("lora_dropout", "fan_in_fan_out", "bias", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_USE_PEFT = "it cannot be merged either, so run it with PEFT"
_REFUSED = {
    "use_dora": ("DoRA", MERGE),
    "use_qalora": ("QA-LoRA", _USE_PEFT),
    "use_bdlora": ("BD-LoRA", MERGE),
    "kasa_config": ("KaSA", MERGE),
    "velora_config": ("VeLoRA", MERGE),
    "monteclora_config": ("MonteCLoRA", MERGE),
    "megatron_config": ("Megatron's parallel layers", MERGE),
    "enable_lora": ("LoRA on parts of a fused matrix", MERGE),
    "target_parameters": ("LoRA on bare parameters, such as experts", MERGE),
    "layer_replication": ("replicated layers", _USE_PEFT),
    "alora_invocation_tokens": ("Activated LoRA", _USE_PEFT),
    "arrow_config": ("Arrow routing", _USE_PEFT),
}
# The others, such as PiSSA, take the adapter's first value out of the base's weights.
_LEAVE_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")

Value = TypeVar("Value")


class LoraConfig:
    """A module is named by its path in transformers' model, such as model.layers.0.mlp.up_proj."""

    def __init__(self, settings: Settings) -> None:
        _refuse_variants(settings)
        self._settings = settings
        self._rank, self._alpha = settings.integer("r", 8), _alpha(settings, "lora_alpha")
        self._ranks = _by_pattern(settings, "rank_pattern", Settings.integer)
        self._alphas = _by_pattern(settings, "alpha_pattern", _alpha)
        self._is_rank_stabilised = settings.flag("use_rslora")
        self._targets = _modules(settings, "target_modules")
        self._excluded = _modules(settings, "exclude_modules")
        self._layers = settings.integers("layers_to_transform")
        self._copied = _names(settings, "modules_to_save")
        self.has_bias = settings.flag("lora_bias")
        self.keeps_tie = settings.flag("ensure_weight_tying")
        self.trains_tokens = bool(settings.values.get("trainable_token_indices"))

    def rank(self, module: str) -> int:
        return next((rank for pattern, rank in self._ranks if pattern.fullmatch(module)), self._rank)

    def scale(self, module: str) -> float:
        alpha = next((alpha for pattern, alpha in self._alphas if pattern.fullmatch(module)), self._alpha)
        return alpha / (math.sqrt(self.rank(module)) if self._is_rank_stabilised else self.rank(module))

    def targets(self, module: str) -> bool | None:
        """Whether PEFT would adapt it. None where the config leaves that to PEFT's own tables."""
        if self.copies(module) or (self._excluded and self._excluded.fullmatch(module)):
            return False
        listed: Any = self._settings.values.get("target_modules")
        if self._targets is None or listed == "all-linear":
            return None
        if not self._targets.fullmatch(module):
            return False
        if not self._layers or isinstance(listed, str) or module in listed:
            return True
        layer = re.search(r"\.(\d+)\.", module)
        return layer is not None and int(layer[1]) in self._layers

    def copies(self, module: str) -> bool:
        """Whether it was trained whole. PEFT then trains a copy, which is tied to nothing."""
        return any(f".{name}." in f".{module}." for name in self._copied)

    def trained_tokens(self, module: str) -> tuple[int, ...]:
        """The rows of a table that were trained alone."""
        key = "trainable_token_indices"
        if not isinstance(self._settings.values.get(key), dict):
            return self._settings.token_ids(key)
        tables = self._settings.section(key)
        return next((tables.token_ids(name) for name in tables.values if module.endswith(name)), ())


def _refuse_variants(settings: Settings) -> None:
    def refuse(key: str, what: str, cure: str) -> None:
        value = json.dumps(settings.values[key], ensure_ascii=False)[:60]
        raise CheckpointError(
            f"{settings.source} asks for {what} ({key} is {value}), which is not supported: {cure}."
        )

    values = settings.values
    if "lora_parameters" in settings:
        refuse("lora_parameters", "an adapter in MLX's format", "fuse it into its base with mlx_lm.fuse")
    if "peft_type" not in settings:
        settings.refuse("peft_type", '"LORA"')
    if values["peft_type"] != "LORA":
        refuse("peft_type", "another method than LoRA", f"if PEFT can, {MERGE}")
    if values.get("task_type") not in (None, "CAUSAL_LM"):
        refuse("task_type", "another task than generating text", "use an adapter for CAUSAL_LM")
    start = values.get("init_lora_weights")
    if not (start is None or isinstance(start, bool) or str(start).lower() in _LEAVE_THE_BASE):
        convert = "save it as a plain LoRA with path_initial_model_for_weight_conversion"
        refuse("init_lora_weights", "an initialisation that may change the base", f"{convert}, or {MERGE}")
    for key, value in values.items():
        # PEFT writes every option that it has, and one that is off changes nothing.
        if key not in _FOLLOWED | _WITHOUT_BEARING and value is not False and value not in (None, [], {}):
            unknown = "an unknown option", f"remove it if it has no bearing on inference, or else {MERGE}"
            refuse(key, *_REFUSED.get(key, unknown))


def _alpha(settings: Settings, key: str) -> float:
    """Zero switches an adapter off, and less subtracts it."""
    value = settings.values.get(key, 8)
    if type(value) not in (int, float) or not abs(value) < 1e30:
        settings.refuse(key, "a number")
    return float(value)


def _by_pattern(
    settings: Settings, key: str, read: Callable[[Settings, str], Value]
) -> list[tuple[re.Pattern[str], Value]]:
    section = settings.section(key)
    return [(_compiled(settings, key, rf"(.*\.)?({end})"), read(section, end)) for end in section.values]


def _modules(settings: Settings, key: str) -> re.Pattern[str] | None:
    """A string is a pattern for whole paths, and a list holds their endings."""
    if isinstance(pattern := settings.values.get(key), str):
        return _compiled(settings, key, pattern)
    names = _names(settings, key)
    return re.compile(rf"(.*\.)?({'|'.join(map(re.escape, names))})") if names else None


def _names(settings: Settings, key: str) -> list[str]:
    names: Any = settings.values[key] if key in settings else []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        settings.refuse(key, "a list of modules' names")
    return names


def _compiled(settings: Settings, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        settings.refuse(key, "made of valid regular expressions")
