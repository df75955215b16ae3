"""Measures `jax-mpk serve` over HTTP beside the bare paged step, then soaks it with mixed requests.

    python -m benchmarks.serving --shape llama-3.2-1b
    python -m benchmarks.serving --shape llama-3.2-1b --clients 16 32 64
    python -m benchmarks.serving --model HuggingFaceTB/SmolLM2-135M-Instruct --clients 1 4 --max-tokens 64

The server is a process of its own. A shape gets random weights and a synthetic tokenizer. Each line is JSON.

  first_token_ms     the median, with all the clients asking at once
  token_us           the median time of a request's later tokens, while its neighbours' prompts are read too
  best_token_us      the least of those times: that of a request whose neighbours had all been read
  engine_step_us     a step, as the server's engine counts it
  engine_prefill_ms  the reading of one prompt, likewise
  step_us            the loop of `jax-mpk bench --page-size 64`, at the same batch, sampling and mean position
  ratio              token_us over step_us
  compilations       since the warm-up
  host_mb, device_mb the server's resident memory, and what it has in use on a GPU
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from benchmarks import serving_soak
from benchmarks.serving_client import Server
from benchmarks.serving_host import host, shape_of
from benchmarks.serving_rounds import time_rounds
from jax_mpk.bench import REPEATS, STEPS, Workload
from jax_mpk.bench.loop import compile_loop
from jax_mpk.cli.loading import device_name
from jax_mpk.comparison.loop import time_loops
from jax_mpk.generation import MAX_BATCH, Sampling
from jax_mpk.generation.config import PAGE_SIZE

SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
}


class BareStep:
    """The loop that `jax-mpk bench` times. Its check of parity is left out, to save compiling a reference."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._model, self._engine = shape_of(options), options.engine

    def compile(self, batch: int, sampling: str, mean_position: int) -> tuple[Workload, Any]:
        start = max(0, mean_position - STEPS // 2)
        chosen = Sampling(**SAMPLINGS[sampling])
        workload = Workload(
            "the model", self._model, batch, start, sampling=chosen, steps=STEPS, page_size=PAGE_SIZE
        )
        return workload, compile_loop(self._model, self._engine, STEPS, *workload.abstract_arguments()[1:])

    def microseconds(self, batch: int, sampling: str, mean_position: int) -> float:
        workload, loop = self.compile(batch, sampling, mean_position)
        weights, cache, *inputs = workload.random_arguments()
        return 1e6 * time_loops(lambda cache: loop(weights, cache, *inputs), cache, REPEATS)[0] / STEPS


@contextlib.contextmanager
def _server(options: argparse.Namespace) -> Iterator[Callable[[], str]]:
    """Gives a function that waits for the server's URL."""
    spawning = multiprocessing.get_context("spawn")
    reader, writer = spawning.Pipe(duplex=False)
    process = spawning.Process(target=host, args=(options, writer))
    with reader:
        with writer:
            process.start()

        def url() -> str:
            try:
                return str(reader.recv())
            except EOFError:
                raise SystemExit("The server ended before it was ready.") from None

        try:
            yield url
            process.terminate()
            process.join(60)
            _report({"server_exit_status": process.exitcode})
        finally:
            process.kill()
            process.join()


def _report(row: dict[str, Any]) -> None:
    print(json.dumps(row), flush=True)


async def _measure(url: str, step: BareStep, options: argparse.Namespace) -> None:
    async with serving_soak.connect(Server(url)) as client:
        while (await serving_soak.metrics(client))["compiling"]:  # its quicker programs, in the background
            await asyncio.sleep(0.5)
        for sampling, clients in itertools.product(options.samplings, options.clients):
            sizes = options.prompt_words, options.max_tokens, options.rounds
            row = {"sampling": sampling} | await time_rounds(client, clients, *sizes, SAMPLINGS[sampling])
            step_us = step.microseconds(clients, sampling, row["position"])  # while the server is idle
            compilations = int((await serving_soak.metrics(client))["compilations_total"])
            ratio = round(row["token_us"] / step_us, 3)
            _report(row | {"step_us": round(step_us, 1), "ratio": ratio, "compilations": compilations})
        if options.soak:
            await serving_soak.soak(
                client,
                _report,
                requests=options.soak,
                clients=max(options.clients) * 3 // 2,
                words=options.soak_words,
                tokens=min(options.max_tokens, 128),
                seconds=options.soak_seconds,
            )


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--shape", default="llama-3.2-1b", help="a name from `jax-mpk bench --list`")
    which.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--engine", choices=["mpk", "xla"], default="mpk")
    parser.add_argument("--context", type=int, help="by default, the server's")
    parser.add_argument("--cache-tokens", type=int, help="by default, the server's")
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="by default, the server's")
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 8, 16], help=f"up to {MAX_BATCH}")
    parser.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    parser.add_argument("--prompt-words", type=int, default=120, help="about a token each")
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, default=2000, help="mixed requests; 0 skips them")
    parser.add_argument("--soak-words", type=int, default=3000, help="in the longest of their prompts")
    parser.add_argument("--soak-seconds", type=float, default=90, help="after which no more are sent")
    options = parser.parse_args(argv)
    if not all(1 <= clients <= MAX_BATCH for clients in options.clients):
        parser.error(f"--clients must be from 1 to {MAX_BATCH}")
    if min(options.rounds, options.prompt_words, options.soak_words, options.max_tokens - 1) < 1:
        parser.error(
            "--rounds, --prompt-words and --soak-words must be 1 or more, and --max-tokens 2 or more"
        )
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options, began = _parse(argv), time.perf_counter()
    with _server(options) as wait_for_url:
        step = BareStep(options)
        position = options.prompt_words + 3 + options.max_tokens // 2  # a template adds a few tokens
        with ThreadPoolExecutor() as threads:  # while the server warms up
            cases = itertools.product(options.clients, options.samplings)
            list(threads.map(lambda case: step.compile(*case, position), cases))
        url = wait_for_url()
        ready = round(time.perf_counter() - began, 1)
        name = options.model or options.shape
        _report({"model": name, "device": device_name(), "jax": jax.__version__, "ready_seconds": ready})
        gc.freeze()  # a full collection of what tracing left would delay the clients' clocks
        try:
            asyncio.run(_measure(url, step, options))
        finally:
            gc.unfreeze()


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # two processes share the device
    main()
