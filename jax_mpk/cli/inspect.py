"""jax-mpk explain and jax-mpk profile"""

from __future__ import annotations

import json
import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jax_mpk

from . import options
from .loading import find_shape, page_size_for
from .terminal import activity, note, printable, write

if TYPE_CHECKING:
    from jax_mpk.bench import Workload

EXPLAIN_EXAMPLES = (
    "explain llama-3.2-1b --target h100",
    "explain --model HuggingFaceTB/SmolLM2-135M-Instruct --batch 8 --json",
    "explain qwen3-0.6b --target h100 --graph stages.svg",
    "explain smollm2-135m --target h100 --show tasks",
    "explain llama-3.1-70b --devices 4 --target h100",
)
PROFILE_EXAMPLES = (
    "profile qwen3-0.6b",
    "profile llama-3.2-1b --position 4096 --trace step.json --timeline step.svg",
)


class Listing(StrEnum):
    ir = "ir"
    tasks = "tasks"
    source = "source"


Shape = Annotated[
    str | None,
    typer.Argument(
        metavar="[SHAPE]", help=f"A shape from `jax-mpk bench --list`. By default, {options.DEFAULT_SHAPE}."
    ),
]


def explain(
    shape: Shape = None,
    model: options.ModelForShape = None,
    adapter: options.Adapter = None,
    batch: options.Batch = 1,
    position: options.Position = 128,
    capacity: options.Capacity = None,
    dtype: options.DType = None,
    quantize: options.Quantize = None,
    tokens: options.Tokens = 1,
    prefill_tokens: options.PrefillTokens = 0,
    page_size: options.PageSize = None,
    contiguous: options.Contiguous = False,
    kv_cache_dtype: options.KVCacheDType = options.CacheDTypeName.auto,
    int8_cache: options.Int8Cache = False,
    devices: options.Devices = 1,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    target: Annotated[
        str | None,
        typer.Option(help="The card to plan for, such as h100. By default, this machine's device."),
    ] = None,
    graph: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the stages to a .svg or .dot file.")
    ] = None,
    as_json: options.Json = False,
    show: Annotated[
        Listing | None,
        typer.Option(help="Print the program instead: its tensor IR after each pass, its tasks, or its C++."),
    ] = None,
) -> None:
    """Show how a decode step is planned. Needs no weights and no GPU."""
    if show and as_json:
        raise ValueError("Give --show or --json, not both.")
    _require_writable("--graph", graph, (".svg", ".dot"))
    workload = _workload(
        shape,
        model,
        adapter,
        dtype,
        quantize,
        (temperature, top_k, top_p),
        devices,
        batch=batch,
        position=position,
        capacity=capacity,
        tokens=tokens,
        prefill_tokens=prefill_tokens,
        page_size=page_size,
        contiguous=contiguous,
        kv_cache_dtype=kv_cache_dtype,
        int8_cache=int8_cache,
    )
    with activity() as shown:
        shown.show("planning")
        report = jax_mpk.explain(workload.step(), *workload.abstract_arguments(), target=target)
    if as_json:
        write(json.dumps(report.to_dict(), indent=2) + "\n")
    else:
        write(printable(report.show(show) if show else str(report)) + "\n")
    if graph is not None:
        report.draw(graph)
        note(f"Drew the stages in {graph}.")


def profile(
    shape: Shape = None,
    model: options.ModelForShape = None,
    adapter: options.Adapter = None,
    batch: options.Batch = 1,
    position: options.Position = 128,
    capacity: options.Capacity = None,
    dtype: options.DType = None,
    quantize: options.Quantize = None,
    tokens: options.Tokens = 1,
    prefill_tokens: options.PrefillTokens = 0,
    page_size: options.PageSize = None,
    contiguous: options.Contiguous = False,
    kv_cache_dtype: options.KVCacheDType = options.CacheDTypeName.auto,
    int8_cache: options.Int8Cache = False,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .json trace for Perfetto.")
    ] = None,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw each SM's tasks to a .svg file.")
    ] = None,
) -> None:
    """Run a decode step on random weights, and show where its time goes."""
    _require_writable("--trace", trace, (".json",))
    _require_writable("--timeline", timeline, (".svg",))
    workload = _workload(
        shape,
        model,
        adapter,
        dtype,
        quantize,
        (temperature, top_k, top_p),
        batch=batch,
        position=position,
        capacity=capacity,
        tokens=tokens,
        prefill_tokens=prefill_tokens,
        page_size=page_size,
        contiguous=contiguous,
        kv_cache_dtype=kv_cache_dtype,
        int8_cache=int8_cache,
    )
    with activity() as shown:
        shown.show("drawing weights")
        arguments = workload.random_arguments()
        shown.show("compiling and running")
        recording = jax_mpk.profile(workload.step(), *arguments)
    write(printable(str(recording)) + "\n")
    if trace is not None:
        recording.write_trace(trace)
        note(f"Wrote the trace to {trace}: open it in Perfetto.")
    if timeline is not None:
        recording.draw(timeline)
        note(f"Drew the timeline in {timeline}.")


def _workload(
    shape: str | None,
    model: str | None,
    adapter: str | None,
    dtype: options.DTypeName | None,
    quantize: options.FormatName | None,
    sampler: tuple[float | None, int | None, float | None],
    devices: int = 1,
    *,
    kv_cache_dtype: options.CacheDTypeName,
    int8_cache: bool,
    page_size: int | None,
    contiguous: bool,
    **step: Any,
) -> Workload:
    from jax_mpk.bench import Workload
    from jax_mpk.generation import Sampling
    from jax_mpk.models.quantisation.cache_dtypes import checked_cache_dtype

    if shape is not None and model is not None:
        raise ValueError("Give a named shape or --model, not both.")
    sampling, cache_dtype = Sampling(*sampler, seed=0), checked_cache_dtype(kv_cache_dtype, int8_cache)
    name = next(name for name in (shape, model, options.DEFAULT_SHAPE) if name is not None)
    decoder = find_shape(name, dtype, quantize, model is not None, devices, adapter)
    page_size = page_size_for(decoder, contiguous, page_size)
    return Workload(name, decoder, sampling=sampling, page_size=page_size, kv_cache_dtype=cache_dtype, **step)


def _require_writable(option: str, path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Refuses a file that could not be written, before the work that would fill it."""
    if path is None:
        return
    if path.suffix not in suffixes:
        raise ValueError(f"{option} takes a file that ends in {' or '.join(suffixes)}, not {path}.")
    if not path.parent.is_dir():
        raise ValueError(f"{option} cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{option} cannot write {path}: it is a folder, or it is read-only.")
