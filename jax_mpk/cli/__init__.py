"""The jax-mpk command. Each command imports JAX only when it runs, so that --help answers at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer

import jax_mpk

from . import bench, chat, doctor, generate, inspect, serve, train_draft
from .terminal import reporting_errors

app = typer.Typer(
    name="jax-mpk",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"jax-mpk {line}" for line in lines)])


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"jax-mpk {jax_mpk.__version__}")
        raise typer.Exit()


@app.callback(epilog=_examples('generate "Why is the sky blue?"', "bench qwen3-0.6b", "doctor"))
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run a language model's decode step as one persistent kernel."""


def _add(command: Callable[..., None], examples: tuple[str, ...]) -> None:
    app.command(epilog=_examples(*examples))(reporting_errors(command))


_add(generate.generate, generate.EXAMPLES)
_add(chat.chat, chat.EXAMPLES)
_add(serve.serve, serve.EXAMPLES)
_add(train_draft.train_draft, train_draft.EXAMPLES)
_add(bench.bench, bench.EXAMPLES)
_add(inspect.explain, inspect.EXPLAIN_EXAMPLES)
_add(inspect.profile, inspect.PROFILE_EXAMPLES)
_add(doctor.doctor, doctor.EXAMPLES)


def main() -> None:
    app(prog_name="jax-mpk")
