"""Compiles a JAX decode step into one persistent kernel behind one XLA custom call."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax_mpk.api import convert, megakernel
    from jax_mpk.comparison import compare
    from jax_mpk.compiler.target import Target
    from jax_mpk.errors import UnsupportedError
    from jax_mpk.generation import Engine, StepModel, generate
    from jax_mpk.models import load
    from jax_mpk.packing import pack, unpack
    from jax_mpk.profiler import profile
    from jax_mpk.report import explain
    from jax_mpk.runtime import check, register_handlers
    from jax_mpk.training import train_draft

__version__ = "0.1.0"

__all__ = [
    "Engine",
    "StepModel",
    "Target",
    "UnsupportedError",
    "__version__",
    "check",
    "compare",
    "convert",
    "explain",
    "generate",
    "load",
    "megakernel",
    "pack",
    "profile",
    "register_handlers",
    "train_draft",
    "unpack",
]

# Names are imported on first use, so that `jax-mpk --help` does not wait for JAX and Flax.
_HOMES = {
    "Engine": "generation",
    "StepModel": "generation",
    "Target": "compiler.target",
    "UnsupportedError": "errors",
    "check": "runtime",
    "compare": "comparison",
    "convert": "api",
    "explain": "report",
    "generate": "generation",
    "load": "models",
    "megakernel": "api",
    "pack": "packing",
    "profile": "profiler",
    "register_handlers": "runtime",
    "train_draft": "training",
    "unpack": "packing",
}


def __getattr__(name: str) -> Any:
    if name in ("api", "models", "runtime"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
