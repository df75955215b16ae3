"""Finds the line of the user's code that an equation came from."""

import os
import sys
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

_LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "contextlib", "functools")
_OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep


@lru_cache(maxsize=1 << 12)
def _is_library(filename: str) -> bool:
    if filename.startswith(_OWN_FOLDER):
        return not filename.startswith(_OWN_FOLDER + "models")
    paths = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    return any(filename.startswith(path.removesuffix("__init__.py")) for path in paths if path)


@lru_cache(maxsize=1 << 12)
def _line_of(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def source_of(eqn: Any) -> str | None:
    """The innermost frame that is not a library's, as "file:line"."""
    traceback = eqn.source_info.traceback
    if traceback is not None:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if not _is_library(code.co_filename):
                return f"{code.co_filename}:{_line_of(code, offset)}"
    return None


def is_library_function(jaxpr: Any) -> bool:
    """Such a function is traced once, so its equations may point at some earlier caller."""
    filename = jaxpr.debug_info.func_filename
    return filename is not None and _is_library(filename)
