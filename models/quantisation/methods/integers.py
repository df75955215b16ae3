"""The configs of AWQ, GPTQ and auto-round."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from ...settings import Settings
from ..formats import Int4
from ..layouts import Awq, FirstGptq, Gptq, StoredLayout
from ..schemes import Rule, Storage, matching, named
from .common import ALL, PLAIN_HEAD, group_size, integer_format, key_in_use, left_out, refuse_scheme, word


def _bits(declared: Settings, method: str, default: int | None = None) -> int:
    if (numbers := word(declared, "int", "data_type")) != "int":
        refuse_scheme(declared, f"{method} of {numbers}")
    return declared.integer(key_in_use(declared, "bits", "w_bit"), default)


def _awq_storage(declared: Settings) -> Storage:
    """Its zero points are stored even where they are said to be absent, and are then in the middle."""
    if (bits := _bits(declared, "AWQ", 4)) != 4:
        refuse_scheme(declared, f"{bits}-bit AWQ")
    return Storage(Awq, Int4(group_size(declared), has_zeros=True))


def awq(declared: Settings) -> Iterable[Rule]:
    # transformers lets the first win.
    keys = ("version",) if "version" in declared else ("checkpoint_format", "format")
    version = word(declared, "gemm", *keys)
    if version != "gemm" or word(declared, "", "backend") == "llm-awq":
        refuse_scheme(declared, f"AWQ in the {'llm-awq' if version == 'gemm' else version} layout")
    return _packed(declared, "AWQ", _awq_storage)


def _gptq_storage(declared: Settings, layout: type[StoredLayout]) -> Storage:
    group, has_zeros = group_size(declared), not declared.flag("sym", True)
    format = integer_format(declared, "GPTQ", _bits(declared, "GPTQ"), group, has_zeros)
    is_ordered = declared.flag("desc_act") and not declared.flag("static_groups") and group > 0
    return Storage(layout, replace(format, is_ordered=is_ordered))


def gptq(declared: Settings) -> Iterable[Rule]:
    layouts = {"gptq": FirstGptq, "gptq_v2": Gptq}
    # transformers lets the first win.
    version = word(declared, word(declared, "gptq", "format"), "checkpoint_format")
    if declared.flag("is_marlin_format") or version not in layouts:
        refuse_scheme(declared, f"GPTQ in the {'marlin' if version in layouts else version} layout")
    return _packed(declared, "GPTQ", lambda own: _gptq_storage(own, layouts[version]))


def _packed(declared: Settings, method: str, storage: Callable[[Settings], Storage]) -> Iterable[Rule]:
    """The keys that GPTQModel gives both GPTQ and AWQ."""
    if (words := word(declared, "int32", "pack_dtype")) != "int32":
        refuse_scheme(declared, f"{method} in words of {words}")
    if not declared.flag("lm_head"):
        yield PLAIN_HEAD
    exceptions = declared.section("dynamic")
    for key in exceptions.values:
        modules = matching(key.removeprefix("-:").removeprefix("+:"), exceptions.source)
        yield Rule(
            modules, None if key.startswith("-:") else storage(_own(declared, exceptions.section(key)))
        )
    yield from left_out(declared)
    yield Rule(ALL, storage(declared))


def _own(declared: Settings, exception: Settings) -> Settings:
    """What holds for the modules that have settings of their own."""
    given = {key: value for key, value in exception.values.items() if key in exception}
    return Settings({**declared.values, **given}, exception.source)


def auto_round(declared: Settings) -> Iterable[Rule]:
    """It stores its matrices as GPTQ or AWQ does."""
    layouts = {"auto_round:auto_gptq": FirstGptq, "auto_round:gptqmodel": Gptq, "auto_round:auto_awq": Awq}
    packing, numbers = (
        word(declared, "no named packing", "packing_format"),
        word(declared, "int", "data_type"),
    )
    if packing not in layouts or numbers != "int":
        refuse_scheme(declared, f"auto-round's {numbers} in {packing}")

    def storage(own: Settings) -> Storage | None:
        if own.integer("bits") >= 16:
            return None
        return _awq_storage(own) if layouts[packing] is Awq else _gptq_storage(own, layouts[packing])

    exceptions = declared.section("extra_config")
    for key in exceptions.values:
        yield Rule(named(key), storage(_own(declared, exceptions.section(key))))
    yield from (PLAIN_HEAD, Rule(ALL, storage(declared)))
