"""The configs of compressed-tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from ...settings import Settings
from ..formats import Fp8, Int8, Mxfp4, Nvfp4
from ..layouts import ByteWeights, PackedIntegers, PackedMxfp4, PackedNvfp4
from ..schemes import Rule, Storage, matching
from .common import (
    ALL,
    fp8_blocks,
    group_size,
    integer_format,
    listed_names,
    refuse_scheme,
    require_nvfp4_groups,
    word,
)


def rules(declared: Settings) -> Iterable[Rule]:
    if declared.section("transform_config").values:
        refuse_scheme(declared, "compressed-tensors' transforms")
    if (sparsity := word(declared.section("sparsity_config"), "dense", "format")) != "dense":
        refuse_scheme(declared, f"compressed-tensors' {sparsity}")

    def modules(name: str) -> re.Pattern[str]:
        if name.startswith("re:"):
            return matching(name.removeprefix("re:"), declared.source)
        return ALL if name == "Linear" else re.compile(re.escape(name) + "$")

    groups, found = declared.section("config_groups"), []
    if not groups.values and "kv_cache_scheme" not in declared and "sparsity_config" not in declared:
        declared.refuse("config_groups", "a JSON object that describes the weights")
    for group in map(groups.section, groups.values):
        if "weights" in group:
            storage = _compressed(
                group.section("weights"), word(group, word(declared, "", "format"), "format")
            )
            found += [Rule(modules(name), storage) for name in listed_names(group, "targets")]
    found.sort(key=lambda rule: rule.modules is ALL)  # a name goes before a class
    return [*(Rule(modules(name), None) for name in listed_names(declared, "ignore")), *found]


def _compressed(weights: Settings, packing: str) -> Storage:
    bits, numbers = weights.integer("num_bits", 8), word(weights, "int", "type")
    strategy = word(
        weights, "group" if group_size(weights.over(group_size=-1), 1) > 1 else "tensor", "strategy"
    )
    group, has_zeros = (
        group_size(weights, None) if strategy == "group" else 0,
        not weights.flag("symmetric", True),
    )
    is_plain = strategy in ("tensor", "channel", "group")
    is_ordered = word(weights, "", "actorder") in ("group", "dynamic", "true")
    if numbers == "int" and is_plain and packing in ("pack-quantized", "int-quantized", "naive-quantized"):
        format = integer_format(weights, "compressed-tensors", bits, group, has_zeros)
        if packing != "pack-quantized":  # each number has a byte, however few bits it uses
            return Storage(ByteWeights, Int8(group, has_zeros=has_zeros))
        return Storage(PackedIntegers, replace(format, is_ordered=is_ordered))
    if numbers == "float" and not has_zeros:
        if (
            bits == 8
            and packing in ("float-quantized", "naive-quantized")
            and (is_plain or strategy == "block")
        ):
            return Storage(ByteWeights, Fp8(group) if is_plain else fp8_blocks(weights, "block_structure"))
        if (bits, group, packing) == (4, Mxfp4.group, "mxfp4-pack-quantized"):
            return Storage(PackedMxfp4, Mxfp4())
        if (bits, strategy, packing) == (4, "tensor_group", "nvfp4-pack-quantized"):
            require_nvfp4_groups(weights)
            if is_ordered:
                refuse_scheme(weights, "NVFP4 in activation order")
            return Storage(PackedNvfp4, Nvfp4())
    kind = f"{'asymmetric ' * has_zeros}{bits}-bit {numbers}"
    refuse_scheme(weights, f"compressed-tensors' {packing or 'unnamed format'}, of {kind} by {strategy}")
