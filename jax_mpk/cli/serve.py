"""jax-mpk serve"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any, NoReturn

from typer import Option

from . import options
from .loading import device_name, load_models
from .template_args import TemplateArgs, as_kwargs
from .terminal import activity, note, write

EXAMPLES = (
    "serve",
    "serve --model Qwen/Qwen3-0.6B --port 8080 --context 8192",
    "serve --model ./checkpoint --name mine --max-batch 4 --max-queue 16",
)
KEY_VARIABLE = "JAX_MPK_API_KEY"

log = logging.getLogger("jax_mpk.serve")


def _size(meaning: str, least: int = 1, **more: Any) -> Any:
    return Option(min=least, help=meaning, rich_help_panel="The engine's sizes", **more)


def _limit(meaning: str, least: int = 1) -> Any:
    return Option(min=least, help=meaning, rich_help_panel="Limits")


def serve(
    model: options.Model = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    name: Annotated[str | None, Option(help="What clients call the model. By default, as --model.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    allow_origins: Annotated[
        list[str] | None,
        Option("--allow-origin", help="An origin whose pages may call the server, or *. May be repeated."),
    ] = None,
    template_args: TemplateArgs = None,
    tool_call_format: Annotated[
        str | None, Option(help="How the model writes tool calls. By default, as its checkpoint shows.")
    ] = None,
    dtype: options.DType = None,
    quantize: options.Quantize = None,
    kv_cache_dtype: options.KVCacheDType = options.CacheDTypeName.auto,
    engine: options.Engine = options.EngineName.mpk,
    devices: options.Devices = 1,
    fallback: options.Fallback = False,
    speculate: options.Speculate = None,
    draft: options.Draft = None,
    tree_size: options.TreeSize = None,
    guess_cost: options.GuessCost = None,
    max_batch: Annotated[
        int | None,
        _size("Requests that decode together. By default, as many as suit the GPU's memory.", max=256),
    ] = None,
    batch_sizes: Annotated[
        list[int] | None,
        Option(
            "--batch-size",
            min=1,
            max=256,
            help="A smaller batch to compile a kernel for. May be repeated. By default, 1, 4, 8, 16, 32, 64, "
            "128 and 192.",
            rich_help_panel="The engine's sizes",
        ),
    ] = None,
    context: Annotated[
        int | None, _size("The most tokens in a request, prompt included. By default, the model's.")
    ] = None,
    cache_tokens: Annotated[
        int | None, _size("Tokens in the KV cache. By default, every request's context, if that fits.")
    ] = None,
    page_size: Annotated[int | None, _size("Tokens in a page of the KV cache. By default, 64.")] = None,
    prefill_chunk: Annotated[
        int | None, _size("Tokens that XLA prefills before running requests go on. By default, 2,048.")
    ] = None,
    step_tokens: Annotated[
        int | None,
        _size("Tokens in a step that prefills too, or 0. By default 256, where that suits.", 0, max=256),
    ] = None,
    max_body_bytes: Annotated[int | None, _limit("A larger body gets a 413. By default, 4 MiB.")] = None,
    max_prompt_tokens: Annotated[
        int | None, _limit("A longer prompt gets a 400. By default, one less than the context.")
    ] = None,
    max_queue: Annotated[
        int | None, _limit("With more choices waiting, a request gets a 429. By default, 128.", least=0)
    ] = None,
    max_buffered_bytes: Annotated[
        int | None, _limit("The most held of bodies, and again of unread answers. By default, 128 MiB.")
    ] = None,
    client_timeout: Annotated[
        int | None, _limit("Seconds in which to send a body, or to read more of an answer. By default, 60.")
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Clients must send any JAX_MPK_API_KEY. The URL goes to stdout."""
    with exiting_on_sigterm(), _logging_as_notes():
        import jax_mpk.serve
        from jax_mpk.generation.output.tools import checked_call_format
        from jax_mpk.serve.auth import checked_key
        from jax_mpk.serve.cors import checked_origins
        from jax_mpk.serve.listener import Listener
        from jax_mpk.serve.service import Service

        key = checked_key(os.environ.get(KEY_VARIABLE), KEY_VARIABLE)
        origins, call_format = checked_origins(allow_origins or ()), checked_call_format(tool_call_format)
        limits = jax_mpk.serve.Limits(
            **_given(
                max_body_bytes=max_body_bytes,
                max_prompt_tokens=max_prompt_tokens,
                max_queue=max_queue,
                max_buffered_bytes=max_buffered_bytes,
                client_timeout=client_timeout,
            )
        )
        sizes = _given(
            max_batch=max_batch,
            batch_sizes=batch_sizes or None,
            context=context,
            cache_tokens=cache_tokens,
            page_size=page_size,
            prefill_chunk=prefill_chunk,
            step_tokens=step_tokens,
        )
        with Listener(host, port) as listener, activity() as shown:
            write(f"{listener.url}/v1\n")
            if key is None and not listener.is_local:
                note(
                    f"warning: whoever can reach {listener.url} may use it, since {KEY_VARIABLE} is not set."
                )
            decoder, speculation = load_models(
                model, dtype, quantize, speculate, draft, tree_size, guess_cost, devices, adapter
            )
            runner = jax_mpk.Engine(
                decoder,
                kv_cache_dtype=kv_cache_dtype,
                engine=engine.value,
                fallback=fallback,
                **sizes,
                **speculation,
            )
            service = Service(runner, name or model, limits, as_kwargs(template_args), call_format)

            def report() -> None:
                shown.hide()
                note(
                    f"Ready: {name or model} at {listener.url}/v1, engine {engine.value}, back end "
                    f"{device_name(devices)}. Limits: batch {runner.max_batch}, queue {limits.max_queue:,}, "
                    f"context {runner.context:,} tokens, prompt {limits.longest_prompt(runner):,} tokens, "
                    f"body {limits.max_body_bytes:,} bytes."
                )

            log.info("Compiling what any request needs.")
            shown.show("warming up")
            listener.serve(service, key, report, origins)


def _given(**values: Any) -> dict[str, Any]:
    """The defaults live beside JAX, which --help does not wait for."""
    return {name: value for name, value in values.items() if value is not None}


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    def leave(*_: Any) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: None)  # a wrapper may pass on the one that its group got
        raise SystemExit(0)

    usual = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a server outlives the reader of its log
            note(f"{record.levelname.lower()}: {self.format(record)}")


@contextlib.contextmanager
def _logging_as_notes() -> Iterator[None]:
    """A terminal has a progress bar in place of the lines about progress."""
    handler, ours = _Notes(), logging.getLogger("jax_mpk")
    loggers, level = [ours, logging.getLogger("uvicorn")], ours.level
    ours.setLevel(logging.WARNING if sys.stderr.isatty() else logging.INFO)
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        ours.setLevel(level)
        for logger in loggers:
            logger.removeHandler(handler)
