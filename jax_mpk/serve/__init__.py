"""OpenAI's and Anthropic's HTTP APIs in front of an engine. It needs the `serve` extra."""

from importlib.util import find_spec

if _missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f'Serving needs {", ".join(_missing)}: run `pip install ".[serve]"` in your clone of jax_mpk.'
    )

from .admission import Limits
from .app import create_app

__all__ = ["Limits", "create_app"]
