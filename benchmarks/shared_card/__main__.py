"""Times the exchange, and a model as several ranks on one GPU, against the same model as one rank.

python -m benchmarks.shared_card qwen3-8b --ranks 2 4
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.bench import Workload, measure
from jax_mpk.bench.timing import STEPS
from jax_mpk.models import abstract_model
from jax_mpk.models.random_weights import random_shard
from jax_mpk.profiler.recording import Profile, read_clocks

from . import Run, SharedCard, jaxpr_of_a_rank, on_axis

_POSITION, _REPEATS = 128, 5
_FEW, _MANY = 8, 136


def _checked(run: Run) -> Run:
    if run.error:
        raise RuntimeError(run.error)
    return run


def step_us(card: SharedCard, arguments: Sequence[Sequence[Any]], steps: int) -> float:
    runs = [_checked(card.run(arguments, steps)).seconds for _ in range(1 + _REPEATS)]
    return statistics.median(runs[1:]) / steps * 1e6


def exchange_us(ranks: int, width: int) -> float:
    """What one more sum adds to a chain of them, with the hop that brings its operand."""

    def chain_us(length: int) -> float:
        def chain(x: jax.Array) -> jax.Array:
            for _ in range(length):
                x = jax.lax.psum(x[::-1], "ranks") / ranks
            return x

        x = jnp.ones(width, jnp.bfloat16)
        return step_us(
            SharedCard(jaxpr_of_a_rank(on_axis(chain, "ranks", ranks), x), ranks), [[x]] * ranks, 500
        )

    return (chain_us(_MANY) - chain_us(_FEW)) / (_MANY - _FEW)


def overlap(profile: Profile) -> dict[str, float]:
    """Medians over the exchanges that a product follows, and over that product's workers."""
    rows = []
    for at, exchange in enumerate(profile.stages):
        product = next((stage for stage in profile.stages[at:] if stage.summary.kind == "product"), None)
        if exchange.summary.kind == "exchange" and exchange.summary.after and product and product.loading:
            began = max(profile.stages[before].ended.max() for before in exchange.summary.after)
            ended = exchange.ended.max()
            rows.append(
                (ended - began, np.median(ended - product.loading[0]), np.median(product.loading[1] - ended))
            )
    names = "exchange_in_the_step_us", "next_weights_load_from_us_before_its_end", "and_until_us_after"
    return dict(zip(names, np.median(rows, 0).round(1).tolist(), strict=True))


def measure_ranks(shape: str, ranks: int, batch: int, shows_profile: bool) -> dict[str, Any]:
    """At the mean position of the one-rank loop."""
    model = abstract_model(shape, devices=ranks)
    workload = Workload(shape, model, batch, _POSITION + STEPS // 2, 2 * _POSITION)
    jaxpr = jaxpr_of_a_rank(workload.step(), *workload.abstract_arguments())
    weights = [jax.tree.leaves(random_shard(model, rank)) for rank in range(ranks)]
    inputs = jax.tree.leaves(
        (
            np.zeros(batch, np.int32),
            np.full(batch, workload.position, np.int32),
            workload.sampling.controls(batch),
        )
    )
    cache = jaxpr.in_avals[len(weights[0]) : -len(inputs)]
    arguments = [
        [*own, *(jnp.full(each.shape, 0.5, each.dtype) for each in cache), *inputs] for own in weights
    ]

    card, profiled = SharedCard(jaxpr, ranks), SharedCard(jaxpr, ranks, profile=True)
    outputs = _checked(card.run(arguments)).outputs
    tokens = {np.asarray(chosen).tobytes() for *_, chosen, _ in outputs}
    if len(tokens) != 1:
        raise RuntimeError("The ranks chose different tokens.")
    row = {"ranks": ranks, "step_us": round(step_us(card, arguments, STEPS), 1)}
    profile = read_clocks(
        profiled.plan, np.asarray(_checked(profiled.run(arguments, 4)).results[0][-1]), "cuda"
    )
    if shows_profile:
        print(profile)
    return row | overlap(profile) | {"exchange_alone_us": round(exchange_us(ranks, model.config.width), 2)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--profile", action="store_true", help="print the first rank's profile")
    options = parser.parse_args(argv)
    for ranks in options.ranks:
        if ranks == 1:
            workload = Workload(
                options.shape, abstract_model(options.shape), options.batch, _POSITION, steps=STEPS
            )
            row = {
                "ranks": 1,
                "step_us": round(measure(workload, 1, ["mpk"], _REPEATS).timings["mpk"].step_us, 1),
            }
        else:
            row = measure_ranks(options.shape, ranks, options.batch, options.profile)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
