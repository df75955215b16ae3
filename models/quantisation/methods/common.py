"""The settings that several makers spell alike."""

from __future__ import annotations

import re
from typing import NoReturn

from ...errors import CheckpointError
from ...settings import Settings
from ..formats import Fp8, Int4, Int8, Nvfp4, Quantised
from ..schemes import HEAD, Rule, named

ALL = re.compile("")  # modules
PLAIN_HEAD = Rule(named(HEAD), None)


def refuse_scheme(declared: Settings, scheme: object) -> NoReturn:
    raise CheckpointError(
        f"The checkpoint is quantised with {scheme!s:.100} (see {declared.source}), which is not supported: "
        "use its original, or a copy in AWQ, GPTQ, FP8, MXFP4, NVFP4 or compressed-tensors' 4 or 8 bits."
    )


def key_in_use(declared: Settings, *keys: str) -> str:
    """Of the names that a setting has had, the one that is used here. Any others must agree with it."""
    first, *others = [key for key in keys if key in declared] or keys[:1]
    for key in others:
        ours, theirs = (declared.values[each] for each in (first, key))
        if ours != theirs and str(ours).lower() != str(theirs).lower():
            declared.refuse(key, f"the same as {first}")
    return first


def word(declared: Settings, default: str, *keys: str) -> str:
    key = key_in_use(declared, *keys)
    return str(declared.values[key]).lower() if key in declared else default


def listed_names(declared: Settings, key: str) -> list[str]:
    names = declared.values.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        declared.refuse(key, "a list of names")
    return names


def left_out(declared: Settings) -> list[Rule]:
    keys = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    return [Rule(named(name), None) for key in keys for name in listed_names(declared, key)]


def group_size(declared: Settings, default: int | None = 128) -> int:
    key = key_in_use(declared, "group_size", "q_group_size")
    return 0 if declared.values.get(key) == -1 else declared.integer(key, default)


def integer_format(declared: Settings, method: str, bits: int, group: int, has_zeros: bool) -> Quantised:
    if bits not in (4, 8):
        refuse_scheme(declared, f"{bits}-bit {method}")
    return (Int4 if bits == 4 else Int8)(group, has_zeros=has_zeros)


def fp8_blocks(declared: Settings, key: str) -> Quantised:
    sizes = declared.integers(key)
    if len(sizes) != 2 or not all(0 < size < 2**31 for size in sizes):
        declared.refuse(key, "two positive whole numbers")
    return Fp8(group=sizes[1], rows=sizes[0])


def require_nvfp4_groups(declared: Settings) -> None:
    if declared.values.get("group_size") != Nvfp4.group:
        declared.refuse("group_size", f"{Nvfp4.group} in nvfp4")
