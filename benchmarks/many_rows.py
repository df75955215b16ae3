"""Times steps of many rows on a paged KV cache, beside XLA, and prints a line of JSON for each.

    python -m benchmarks.many_rows bf16:4x16 int4:64x1 fp8:60x1+1x16+1x180
    python -m benchmarks.many_rows --mlp-only int4:1x64 int4:1x64:warpgroup_rows=0
    python -m benchmarks.many_rows --shape qwen3-30b-a3b --plan-only h100 bf16:37x1

A case is FORMAT:ROWS[:TUNING]. ROWS is REQUESTSxTOKENS, all at the position, and several tokens form a tree.
A sum of such terms is one ragged step, whose requests have any length up to twice the position. TUNING is
NAME=NUMBER,... for fields of the compiler's Tuning. The head is cut to 2,048 tokens.
"""

import argparse
import ast
import dataclasses
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from benchmarks import runner
from benchmarks.architectures.timing import MOST_ERROR_WITH_EXPERTS
from benchmarks.runner import Case, positive
from jax_mpk.bench import Workload
from jax_mpk.compiler.target import Tuning
from jax_mpk.generation.runner.traffic import cache_bytes, weight_bytes
from jax_mpk.generation.step import logits_of
from jax_mpk.models import Decoder, Span, abstract_model, random_cache, with_random_weights
from jax_mpk.models.memory import size_in_bytes

PAGE_SIZE = 64
VOCABULARY = 2048


class Rows(NamedTuple):
    text: str
    quantize: str | None
    terms: list[tuple[int, int]]  # requests, and the tokens of each
    tuning: dict[str, Any]

    @property
    def tokens(self) -> np.ndarray:
        """Of each request."""
        return np.array([tokens for requests, tokens in self.terms for _ in range(requests)])


def parse_rows(text: str) -> Rows:
    term, setting = r"[1-9]\d*x[1-9]\d*", r"\w+=[\d.]+"
    if not (match := re.fullmatch(rf"(\w+):({term}(?:\+{term})*)(?::({setting}(?:,{setting})*))?", text)):
        raise argparse.ArgumentTypeError(f"a case is FORMAT:ROWS[:TUNING], as in int4:4x16, not {text!r}")
    terms = [(int(requests), int(tokens)) for requests, tokens in re.findall(r"(\d+)x(\d+)", match[2])]
    tuning = {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=([\d.]+)", match[3] or "")}
    if unknown := tuning.keys() - {field.name for field in dataclasses.fields(Tuning)}:
        raise argparse.ArgumentTypeError(f"Tuning has no {min(unknown)}")
    return Rows(text, None if match[1] == "bf16" else match[1], terms, tuning)


def _mlps(model: Decoder, rows: Rows, options: argparse.Namespace) -> Case:
    def flat_mlps(model: Decoder) -> tuple[list[Any], Any]:
        return jax.tree.flatten([layer.mlp for layer in model.layers])

    def step(weights: list[Array], x: Array) -> Array:
        for mlp in structure.unflatten(weights):
            x = jax.nn.tanh(mlp(x))
        return x

    weights, structure = flat_mlps(model)
    x = np.random.default_rng(0).normal(size=(rows.tokens.sum(), 1, model.config.width)).astype(model.dtype)
    return Case(
        step,
        (weights, x),
        donate_argnums=1,
        draw=lambda: (flat_mlps(with_random_weights(model))[0], x),
        bytes_needed=size_in_bytes(weights),
    )


def _even_step(model: Decoder, rows: Rows, options: argparse.Namespace) -> Case:
    ((requests, tokens),) = rows.terms
    cache = {"page_size": PAGE_SIZE, "kv_cache_dtype": options.kv_cache_dtype}
    workload = Workload(options.shape, model, requests, options.position, tokens=tokens, **cache)

    def step(weights: Any, pool: Any, tokens: Array, positions: Array, controls: Any, layout: Any) -> Any:
        span = layout.span(positions, workload.slots)
        return logits_of(jax.tree.structure(model), weights, pool, tokens, span)

    return Case(
        step,
        workload.abstract_arguments(),
        donate_argnums=1,
        draw=workload.random_arguments,
        bytes_needed=workload.bytes_per_step(),
    )


def _ragged_step(model: Decoder, rows: Rows, options: argparse.Namespace) -> Case:
    generator, counts = np.random.default_rng(0), rows.tokens
    lengths = generator.integers(2 * options.position, size=len(counts))
    owners = np.repeat(np.arange(len(counts)), counts)
    slots = np.concatenate([length + np.arange(count) for length, count in zip(lengths, counts, strict=True)])
    used = (lengths + counts - 1) // PAGE_SIZE + 1
    pages = np.zeros((len(counts), used.max()), int)
    pages[np.arange(used.max()) < used[:, None]] = generator.permutation(used.sum())
    tokens = generator.integers(VOCABULARY, size=(len(owners), 1))
    inputs = [each.astype(np.int32) for each in (tokens, owners, slots, pages)]

    def step(weights: Any, pool: Any, tokens: Array, owners: Array, slots: Array, pages: Array) -> Any:
        span = Span.ragged(owners, slots, pages.shape[1] * PAGE_SIZE, pages)
        return jax.tree.structure(model).unflatten(weights).forward(tokens, span, pool)

    size, name = (int(used.sum()), PAGE_SIZE), options.kv_cache_dtype
    read = sum(map(cache_bytes(model, name), lengths, counts))
    return Case(
        step,
        (jax.tree.leaves(model), model.cache_shapes(*size, name), *inputs),
        donate_argnums=1,
        draw=lambda: (with_random_weights(model), random_cache(model, *size, kv_cache_dtype=name), *inputs),
        bytes_needed=round(weight_bytes(model)(len(owners)) + read),
    )


def case_of(rows: Rows, options: argparse.Namespace) -> Case:
    sizes = {"num_hidden_layers": options.layers, "vocab_size": VOCABULARY}
    model = abstract_model(options.shape, quantize=rows.quantize, **sizes)
    make = _mlps if options.mlp_only else _even_step if len(rows.terms) == 1 else _ragged_step
    return dataclasses.replace(
        make(model, rows, options),
        least_allowed=MOST_ERROR_WITH_EXPERTS if model.config.routing else 0,
        tuning=rows.tuning,
        facts={"shape": options.shape, "layers": options.layers, "rows": int(rows.tokens.sum())},
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="CASE", type=parse_rows)
    parser.add_argument("--shape", default="qwen3-8b")
    parser.add_argument("--layers", type=positive, default=8)
    parser.add_argument("--position", type=positive, default=1024)
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--mlp-only", action="store_true", help="time bare matmuls: a chain of the MLPs")
    runner.add_options(parser, jobs=1, step_seconds=300)
    options = parser.parse_args(argv)
    runner.report([runner.Job(rows.text, partial(case_of, rows, options)) for rows in options.cases], options)


if __name__ == "__main__":
    main()
