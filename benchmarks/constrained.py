"""Times a token that a JSON schema binds, and what it costs the unbound requests in its batch.

    python -m benchmarks.constrained
    python -m benchmarks.constrained --shape qwen3-8b

With --shape, the model is random weights of that shape, with --model's tokenizer. Each line has the median
milliseconds a token, for a batch of plain requests and for one in which some are bound. The bound ones never
finish, so both batches stay full.
"""

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax_mpk
from jax_mpk.cli.options import DEFAULT_MODEL
from jax_mpk.models import abstract_model, with_random_weights

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "born": {"type": "integer", "minimum": 1000, "maximum": 2100},
        "field": {"enum": ["physics", "chemistry", "biology"]},
        "summary": {"type": "string"},
    },
    "required": ["name", "born", "field", "summary"],
    "additionalProperties": False,
}
_BOUND = {"structured_outputs": {"json": {"type": "array", "items": _PERSON, "minItems": 1000}}}


def _token_ms(engine: jax_mpk.Engine, batch: int, bound: int, options: dict[str, Any]) -> float:
    """From when all have their first token."""
    requests = [
        engine.submit(f"List {row + 9} scientists in JSON.", **options, **(_BOUND if row < bound else {}))
        for row in range(batch)
    ]
    while not all(request.tokens or request.is_done for request in requests):
        engine.step()
    began, before = time.perf_counter(), sum(len(request.tokens) for request in requests)
    written = sum(len(request.result().tokens) for request in requests) - before
    return 1000 * (time.perf_counter() - began) * batch / written


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--shape")
    parser.add_argument("--batches", nargs="+", default=["1:1", "8:1", "8:8"], metavar="REQUESTS:BOUND")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--speculate", choices=["lookup"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--engine", choices=["mpk", "xla"], default="mpk")
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args(argv)

    model = jax_mpk.load(given.model, given.dtype)
    if given.shape:
        real, model = model, with_random_weights(abstract_model(given.shape, given.dtype))
        model.tokenizer, model.stop_tokens = real.tokenizer, real.stop_tokens
    options = {"max_tokens": given.max_tokens, "temperature": given.temperature, "ignore_eos": True}
    for batch, bound in (map(int, each.split(":")) for each in given.batches):
        sizes = {"max_batch": batch, "batch_sizes": [], "context": given.max_tokens + 128}
        engine = jax_mpk.Engine(model, engine=given.engine, speculate=given.speculate, **sizes)
        # They take turns, so that a slow spell meets both. The first round compiles.
        rounds = [
            [_token_ms(engine, batch, n, options) for n in (0, bound)] for _ in range(1 + given.repeats)
        ]
        plain, mixed = map(statistics.median, zip(*rounds[1:], strict=True))
        figures = {"plain_ms": round(plain, 3), "bound_ms": round(mixed, 3), "ratio": round(mixed / plain, 3)}
        print(json.dumps({"requests": batch, "bound": bound, **figures}), flush=True)


if __name__ == "__main__":
    main()
