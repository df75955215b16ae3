"""Reads how a checkpoint says that it was quantised, wherever it says so, and refuses other schemes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

from ..errors import CheckpointError
from ..loading.files import Files
from ..settings import Settings
from .config_keys import ANY, KEYS, require_known
from .formats import Fp8, Int4, Int8, Mxfp4, Nvfp4, Quantised
from .fp4_layouts import ModelOptNvfp4, Mxfp4Blocks, PackedMxfp4, PackedNvfp4
from .layouts import Awq, Bytes, FirstGptq, Gptq, PackedIntegers, StoredLayout
from .schemes import HEAD, Listed, Rule, Scheme, Storage, matching, named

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

_ALL, _EXPERTS = re.compile(""), re.compile(r".*\.experts\.")
_PLAIN_HEAD = Rule(named(HEAD), None)


def read_scheme(config: Settings, files: Files | None = None) -> Scheme | None:
    """None for a checkpoint that is not quantised.

    Its first declaration decides. The others are read too, since a maker may put an option in only one.
    """
    first = None
    for declared, usual_method in _declarations(config, files):
        usual_method = "ModelOpt" if "quant_algo" in declared else usual_method
        scheme = _read(declared, first.name if first and usual_method != "ModelOpt" else usual_method)
        first = first or scheme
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
    method = str(declared.values.get(_first(declared, "quant_method", "method")) or usual_method)
    name = method.lower().replace("_", "-")
    if name.startswith("modelopt-") and "quant_algo" in declared:  # such as vLLM's modelopt_fp4
        name = "modelopt"
    if name not in _METHODS:
        _refuse(declared, declared.values.get("quant_algo") or method)
    rules = tuple(_METHODS[name](declared))
    require_known(declared, KEYS[name])
    return Scheme(name, declared.source, rules)


def _refuse(declared: Settings, scheme: object) -> NoReturn:
    raise CheckpointError(
        f"The checkpoint is quantised with {scheme!s:.100} (see {declared.source}), which is not supported: "
        "use its original, or a copy in AWQ, GPTQ, FP8, MXFP4, NVFP4 or compressed-tensors' 4 or 8 bits."
    )


def _first(declared: Settings, *keys: str) -> str:
    """Of the names that a setting has had, the one that is used here. Any others must agree with it."""
    first, *others = [key for key in keys if key in declared] or keys[:1]
    for key in others:
        ours, theirs = (declared.values[each] for each in (first, key))
        if ours != theirs and str(ours).lower() != str(theirs).lower():
            declared.refuse(key, f"the same as {first}")
    return first


def _word(declared: Settings, default: str, *keys: str) -> str:
    key = _first(declared, *keys)
    return str(declared.values[key]).lower() if key in declared else default


def _names(declared: Settings, key: str) -> list[str]:
    names = declared.values.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        declared.refuse(key, "a list of names")
    return names


def _left_out(declared: Settings) -> list[Rule]:
    keys = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    return [Rule(named(name), None) for key in keys for name in _names(declared, key)]


def _group(declared: Settings, default: int | None = 128) -> int:
    key = _first(declared, "group_size", "q_group_size")
    return 0 if declared.values.get(key) == -1 else declared.integer(key, default)


def _integers(declared: Settings, method: str, bits: int, group: int, has_zeros: bool) -> Quantised:
    if bits not in (4, 8):
        _refuse(declared, f"{bits}-bit {method}")
    return (Int4 if bits == 4 else Int8)(group, has_zeros=has_zeros)


def _blocks(declared: Settings, key: str) -> Quantised:
    sizes = declared.integers(key)
    if len(sizes) != 2 or not all(0 < size < 2**31 for size in sizes):
        declared.refuse(key, "two positive whole numbers")
    return Fp8(group=sizes[1], rows=sizes[0])


def _bits(declared: Settings, method: str, default: int | None = None) -> int:
    if (numbers := _word(declared, "int", "data_type")) != "int":
        _refuse(declared, f"{method} of {numbers}")
    return declared.integer(_first(declared, "bits", "w_bit"), default)


def _awq_storage(declared: Settings) -> Storage:
    """Its zero points are stored even where they are said to be absent, and are then in the middle."""
    if (bits := _bits(declared, "AWQ", 4)) != 4:
        _refuse(declared, f"{bits}-bit AWQ")
    return Storage(Awq, Int4(_group(declared), has_zeros=True))


def _awq(declared: Settings) -> Iterable[Rule]:
    # transformers lets the first win.
    keys = ("version",) if "version" in declared else ("checkpoint_format", "format")
    version = _word(declared, "gemm", *keys)
    if version != "gemm" or _word(declared, "", "backend") == "llm-awq":
        _refuse(declared, f"AWQ in the {'llm-awq' if version == 'gemm' else version} layout")
    return _packed(declared, "AWQ", _awq_storage)


def _gptq_storage(declared: Settings, layout: type[StoredLayout]) -> Storage:
    group, has_zeros = _group(declared), not declared.flag("sym", True)
    format = _integers(declared, "GPTQ", _bits(declared, "GPTQ"), group, has_zeros)
    is_ordered = declared.flag("desc_act") and not declared.flag("static_groups") and group > 0
    return Storage(layout, replace(format, is_ordered=is_ordered))


def _gptq(declared: Settings) -> Iterable[Rule]:
    layouts = {"gptq": FirstGptq, "gptq_v2": Gptq}
    # transformers lets the first win.
    version = _word(declared, _word(declared, "gptq", "format"), "checkpoint_format")
    if declared.flag("is_marlin_format") or version not in layouts:
        _refuse(declared, f"GPTQ in the {'marlin' if version in layouts else version} layout")
    return _packed(declared, "GPTQ", lambda own: _gptq_storage(own, layouts[version]))


def _packed(declared: Settings, method: str, storage: Callable[[Settings], Storage]) -> Iterable[Rule]:
    """The keys that GPTQModel gives both GPTQ and AWQ."""
    if (words := _word(declared, "int32", "pack_dtype")) != "int32":
        _refuse(declared, f"{method} in words of {words}")
    if not declared.flag("lm_head"):
        yield _PLAIN_HEAD
    exceptions = declared.section("dynamic")
    for key in exceptions.values:
        modules = matching(key.removeprefix("-:").removeprefix("+:"), exceptions.source)
        yield Rule(
            modules, None if key.startswith("-:") else storage(_own(declared, exceptions.section(key)))
        )
    yield from _left_out(declared)
    yield Rule(_ALL, storage(declared))


def _own(declared: Settings, exception: Settings) -> Settings:
    """What holds for the modules that have settings of their own."""
    given = {key: value for key, value in exception.values.items() if key in exception}
    return Settings({**declared.values, **given}, exception.source)


def _auto_round(declared: Settings) -> Iterable[Rule]:
    """It stores its matrices as GPTQ or AWQ does."""
    layouts = {"auto_round:auto_gptq": FirstGptq, "auto_round:gptqmodel": Gptq, "auto_round:auto_awq": Awq}
    packing, numbers = (
        _word(declared, "no named packing", "packing_format"),
        _word(declared, "int", "data_type"),
    )
    if packing not in layouts or numbers != "int":
        _refuse(declared, f"auto-round's {numbers} in {packing}")

    def storage(own: Settings) -> Storage | None:
        if own.integer("bits") >= 16:
            return None
        return _awq_storage(own) if layouts[packing] is Awq else _gptq_storage(own, layouts[packing])

    exceptions = declared.section("extra_config")
    for key in exceptions.values:
        yield Rule(named(key), storage(_own(declared, exceptions.section(key))))
    yield from (_PLAIN_HEAD, Rule(_ALL, storage(declared)))


def _fp8(declared: Settings) -> Iterable[Rule]:
    if (numbers := _word(declared, "e4m3", "fmt")) not in ("e4m3", "float8_e4m3fn"):
        _refuse(declared, f"FP8 in {numbers}")
    format = _blocks(declared, "weight_block_size") if "weight_block_size" in declared else Fp8()
    return [*_left_out(declared), _PLAIN_HEAD, Rule(_ALL, Storage(Bytes, format))]


def _modelopt(declared: Settings) -> Iterable[Rule]:
    if "quantization" in declared:
        declared = declared.section("quantization")
    if "quant_algo" not in declared:  # only its cache was to be quantised
        return []
    if _word(declared, "", "quant_algo") == "mixed_precision":
        return [*_left_out(declared), *_modelopt_layers(declared)]
    # It lists every matrix that it left alone. Without a list, its default is to leave the head.
    left = [*_names(declared, "exclude_modules"), *_names(declared, "ignore")]
    head = [] if left and not any(HEAD in name for name in left) else [_PLAIN_HEAD]
    return [*_left_out(declared), *head, Rule(_ALL, _modelopt_storage(declared))]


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
    algorithm = _word(declared, "", "quant_algo").upper()
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        groups = declared.section("config_groups")
        for own in (declared, *(groups.section(name).section("weights") for name in groups.values)):
            if "group_size" in own:
                _require_nvfp4_groups(own)
        return Storage(ModelOptNvfp4, Nvfp4())
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"):
        _refuse(declared, algorithm)
    side = _group(declared) if algorithm == "FP8_PB_WO" else 0
    return Storage(Bytes, Fp8(side, side or 1))


def _require_nvfp4_groups(declared: Settings) -> None:
    if declared.values.get("group_size") != Nvfp4.group:
        declared.refuse("group_size", f"{Nvfp4.group} in nvfp4")


def _mxfp4(declared: Settings) -> Iterable[Rule]:
    return [*_left_out(declared), _PLAIN_HEAD, Rule(_ALL, Storage(Mxfp4Blocks, Mxfp4()))]


def _compressed_tensors(declared: Settings) -> Iterable[Rule]:
    if declared.section("transform_config").values:
        _refuse(declared, "compressed-tensors' transforms")
    if (sparsity := _word(declared.section("sparsity_config"), "dense", "format")) != "dense":
        _refuse(declared, f"compressed-tensors' {sparsity}")

    def modules(name: str) -> re.Pattern[str]:
        if name.startswith("re:"):
            return matching(name.removeprefix("re:"), declared.source)
        return _ALL if name == "Linear" else re.compile(re.escape(name) + "$")

    groups, rules = declared.section("config_groups"), []
    if not groups.values and "kv_cache_scheme" not in declared and "sparsity_config" not in declared:
        declared.refuse("config_groups", "a JSON object that describes the weights")
    for group in map(groups.section, groups.values):
        if "weights" in group:
            storage = _compressed(
                group.section("weights"), _word(group, _word(declared, "", "format"), "format")
            )
            rules += [Rule(modules(name), storage) for name in _names(group, "targets")]
    rules.sort(key=lambda rule: rule.modules is _ALL)  # a name goes before a class
    return [*(Rule(modules(name), None) for name in _names(declared, "ignore")), *rules]


def _compressed(weights: Settings, packing: str) -> Storage:
    bits, numbers = weights.integer("num_bits", 8), _word(weights, "int", "type")
    strategy = _word(weights, "group" if _group(weights.over(group_size=-1), 1) > 1 else "tensor", "strategy")
    group, has_zeros = (
        _group(weights, None) if strategy == "group" else 0,
        not weights.flag("symmetric", True),
    )
    is_plain = strategy in ("tensor", "channel", "group")
    is_ordered = _word(weights, "", "actorder") in ("group", "dynamic", "true")
    if numbers == "int" and is_plain and packing in ("pack-quantized", "int-quantized", "naive-quantized"):
        format = _integers(weights, "compressed-tensors", bits, group, has_zeros)
        if packing != "pack-quantized":  # each number has a byte, however few bits it uses
            return Storage(Bytes, Int8(group, has_zeros=has_zeros))
        return Storage(PackedIntegers, replace(format, is_ordered=is_ordered))
    if numbers == "float" and not has_zeros:
        if (
            bits == 8
            and packing in ("float-quantized", "naive-quantized")
            and (is_plain or strategy == "block")
        ):
            return Storage(Bytes, Fp8(group) if is_plain else _blocks(weights, "block_structure"))
        if (bits, group, packing) == (4, Mxfp4.group, "mxfp4-pack-quantized"):
            return Storage(PackedMxfp4, Mxfp4())
        if (bits, strategy, packing) == (4, "tensor_group", "nvfp4-pack-quantized"):
            _require_nvfp4_groups(weights)
            if is_ordered:
                _refuse(weights, "NVFP4 in activation order")
            return Storage(PackedNvfp4, Nvfp4())
    kind = f"{'asymmetric ' * has_zeros}{bits}-bit {numbers}"
    _refuse(weights, f"compressed-tensors' {packing or 'unnamed format'}, of {kind} by {strategy}")


_METHODS: dict[str, Callable[[Settings], Iterable[Rule]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
