"""jax-mpk bench"""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from . import options
from .loading import device_name, find_shape, page_size_for, provide_devices
from .terminal import activity, console, note, printable

if TYPE_CHECKING:
    from jax_mpk.bench import Result

EXAMPLES = (
    "bench smollm2-135m qwen3-0.6b llama-3.2-1b",
    "bench llama-3.2-1b --batch 8 --position 4096 --json",
    "bench llama-3.2-1b --temperature 0.8 --top-p 0.9 --no-xla",
    "bench qwen3-8b --quantize int4 --compare",
    "bench gpt-oss-20b --quantize mxfp4",
    "bench llama-3.2-1b --batch 8 --position 1024 --page-size 16 --compare",
    "bench qwen3-8b --batch 16 --position 4096 --kv-cache-dtype fp8 --compare",
    "bench qwen3-8b --batch 64 --prefill-tokens 192 --position 1024 --compare",
    "bench llama-3.1-70b --devices 4",
    "bench --list",
)


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SHAPE]...", help=f"Named shapes. By default, {options.DEFAULT_SHAPE}."),
    ] = None,
    model: options.ModelForShape = None,
    adapter: options.Adapter = None,
    batch: options.Batch = 1,
    position: options.Position = 128,
    capacity: options.Capacity = None,
    dtype: options.DType = None,
    quantize: options.QuantizeShape = None,
    tokens: options.Tokens = 1,
    prefill_tokens: options.PrefillTokens = 0,
    page_size: options.PageSize = None,
    contiguous: options.Contiguous = False,
    kv_cache_dtype: options.KVCacheDType = options.CacheDTypeName.auto,
    int8_cache: options.Int8Cache = False,
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Also time the plain step, and give the ratio."),
    ] = False,
    devices: options.Devices = 1,
    fallback: options.Fallback = False,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = 0,
    xla: Annotated[bool, typer.Option(help="Time XLA too. Parity with XLA is checked either way.")] = True,
    steps: Annotated[int, typer.Option(min=1, help="Steps in one device loop.")] = 64,
    repeats: Annotated[int, typer.Option(min=1, help="Timed loops, of which the median counts.")] = 7,
    as_json: options.Json = False,
    list_shapes: Annotated[bool, typer.Option("--list", help="Print the named shapes.")] = False,
) -> None:
    """Time a decode step on random weights, beside XLA and the memory floor, after checking its result."""
    import jax

    from jax_mpk.bench import Workload, measure, read_bandwidth
    from jax_mpk.generation import Sampling
    from jax_mpk.models import SHAPES
    from jax_mpk.models.quantisation.cache_dtypes import checked_cache_dtype

    if list_shapes:
        print(json.dumps(list(SHAPES)) if as_json else "\n".join(SHAPES))
        return
    provide_devices(devices)
    sampling = Sampling(temperature, top_k, top_p, seed)
    cache_dtype = checked_cache_dtype(kv_cache_dtype, int8_cache)
    names = [*(shapes or []), *([] if model is None else [model])] or [options.DEFAULT_SHAPE]
    workloads = []
    for name in names:
        decoder = find_shape(name, dtype, quantize, name == model, devices, adapter)
        common = (batch, position, capacity, sampling, steps)
        own_pages = page_size_for(decoder, contiguous, page_size)
        workload = Workload(name, decoder, *common, tokens, own_pages, cache_dtype, fallback, prefill_tokens)
        if compare:
            plain = find_shape(name, dtype, None, name == model, devices, adapter)
            usual = Workload(
                name, plain, *common, page_size=page_size_for(plain, contiguous), fallback=fallback
            )
            if usual.features == workload.features:
                raise ValueError(
                    "--compare needs --quantize, --tokens, --prefill-tokens, --page-size or --kv-cache-dtype."
                )
            workloads.append(usual)
        workloads.append(workload)
    for workload in workloads:
        workload.require_parity_check()
        workload.require_room()

    results = []
    with activity() as shown:
        shown.show("measuring the memory's bandwidth")
        bandwidth = read_bandwidth(devices)
        for workload in workloads:

            def on_phase(phase: str, name: str = workload.name) -> None:
                shown.show(f"{name}: {phase}")

            result = measure(workload, bandwidth, ("mpk", "xla") if xla else ("mpk",), repeats, on_phase)
            results.append(result)
            shown.hide()
            ours = result.timings["mpk"]
            note(
                f"{_title(result)}: parity holds (error {ours.parity_error:.2g}, allowed "
                f"{ours.parity_allowed:.2g}); {ours.step_us:,.1f} us a step"
            )

    pairs = list(zip(results[::2], results[1::2], strict=True)) if compare else []
    ratios = [(other, other.timings["mpk"].step_us / usual.timings["mpk"].step_us) for usual, other in pairs]
    if as_json:
        document = {
            "device": device_name(),
            "jax": jax.__version__,
            "bandwidth_gigabytes_per_second": bandwidth / 1e9,
            "steps": steps,
            "repeats": repeats,
            "sampling": dataclasses.asdict(sampling),
            "results": [dataclasses.asdict(result) for result in results],
            "time_over_plain": {result.shape: ratio for result, ratio in ratios},
        }
        print(json.dumps(document, indent=2))
        return
    print(f"{device_name(devices)}, jax {jax.__version__}, memory read at {bandwidth / 1e9:,.1f} GB/s")
    print(
        f"batch {batch}, position {position:,}, capacity {results[0].capacity:,}, "
        f"{'greedy' if sampling.greedy else 'sampled'}, median of {repeats} loops of {steps} steps"
    )
    if devices > 1:
        exchanger = "XLA, between kernels" if fallback else "the kernels"
        print(f"GB/s and the floor are for one device's share; mpk's exchanges are made by {exchanger}")
    console().print(_table(results, bandwidth))
    for result, ratio in ratios:
        print(f"{printable(_title(result))}: a step takes {ratio:.2f}x the plain step's time")


def _title(result: Result) -> str:
    return ", ".join([result.shape, *result.features])


def _table(results: list[Result], bandwidth: float) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("shape", overflow="fold")
    table.add_column("engine", no_wrap=True)
    for heading in ("us/step", "tokens/s", "GB/s", "of floor", "vs XLA", "compile s"):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        labels = iter([printable(result.shape), ", ".join([result.dtype, *result.features]), ""])
        for engine, timing in result.timings.items():
            table.add_row(
                next(labels),
                engine,
                f"{timing.step_us:,.1f}",
                f"{timing.tokens_per_second:,.1f}",
                f"{timing.gigabytes_per_second:,.1f}",
                f"{result.floor_us / timing.step_us:.0%}",
                f"{result.speedup:.2f}x" if result.speedup and engine == "mpk" else "",
                f"{timing.compile_seconds:.1f}",
            )
        floor = (f"{result.floor_us:,.1f}", f"{result.batch * result.tokens * 1e6 / result.floor_us:,.1f}")
        table.add_row(next(labels), "floor", *floor, f"{bandwidth / 1e9:,.1f}", end_section=True)
    return table
