"""The configs of NVIDIA's ModelOpt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ...settings import Settings
from ..formats import Fp8, Nvfp4
from ..layouts import ByteWeights, ModelOptNvfp4
from ..schemes import HEAD, Listed, Rule, Storage
from .common import (
    ALL,
    PLAIN_HEAD,
    group_size,
    left_out,
    listed_names,
    refuse_scheme,
    require_nvfp4_groups,
    word,
)


def rules(declared: Settings) -> Iterable[Rule]:
    if "quantization" in declared:
        declared = declared.section("quantization")
    if "quant_algo" not in declared:  # only its cache was to be quantised
        return []
    if word(declared, "", "quant_algo") == "mixed_precision":
        return [*left_out(declared), *_modelopt_layers(declared)]
    # It lists every matrix that it left alone. Without a list, its default is to leave the head.
    left = [*listed_names(declared, "exclude_modules"), *listed_names(declared, "ignore")]
    head = [] if left and not any(HEAD in name for name in left) else [PLAIN_HEAD]
    return [*left_out(declared), *head, Rule(ALL, _modelopt_storage(declared))]


def _modelopt_layers(declared: Settings) -> list[Rule]:
    layers, names = declared.section("quantized_layers"), defaultdict(set)
    if not layers.values:
        declared.refuse("quantized_layers", "a JSON object that gives each quantised layer's quant_algo")
    for name in layers.values:
        names[_modelopt_storage(layers.section(name))].add(HEAD if name.endswith(f".{HEAD}") else name)
    return [Rule(Listed(frozenset(own)), storage) for storage, own in names.items()]


def _modelopt_storage(declared: Settings) -> Storage:
    if "quant_algo" not in declared:
        declared.refuse("quant_algo", "the name of an algorithm, such as NVFP4")
    algorithm = word(declared, "", "quant_algo").upper()
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        groups = declared.section("config_groups")
        for own in (declared, *(groups.section(name).section("weights") for name in groups.values)):
            if "group_size" in own:
                require_nvfp4_groups(own)
        return Storage(ModelOptNvfp4, Nvfp4())
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"):
        refuse_scheme(declared, algorithm)
    side = group_size(declared) if algorithm == "FP8_PB_WO" else 0
    return Storage(ByteWeights, Fp8(side, side or 1))
