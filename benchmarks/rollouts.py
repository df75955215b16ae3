"""Times the rollouts of a policy gradient, with logprobs, on random weights. It needs the tunix extra.

    python -m benchmarks.rollouts qwen3-0.6b qwen3-1.7b
    python -m benchmarks.rollouts qwen3-0.6b --mean-tokens 256

Three samplers take turns: Tunix's Qwen3 through our rollout and through Tunix's own, and our own Qwen3 of
that shape. Each figure is the median over the repeats, after one run that compiles. Every sample has --tokens
tokens, unless --mean-tokens makes enough of the vocabulary into stop tokens.
"""

import argparse
import dataclasses
import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.models.dummy_model_creator import create_dummy_model
from tunix.models.qwen3.model import ModelConfig, Qwen3
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

import jax_mpk
from benchmarks.runner import positive
from jax_mpk.generation import MAX_BATCH
from jax_mpk.models import abstract_model, with_random_weights
from jax_mpk.tunix import Rollout, step_model

SHAPES = {"qwen3-0.6b": ModelConfig.qwen3_0p6b, "qwen3-1.7b": ModelConfig.qwen3_1p7b}


class Numbers:
    """A tokenizer whose text is the ids themselves."""

    def encode(self, text: str) -> list[int]:
        return list(map(int, text.split()))

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def pad_id(self) -> int:
        return 0

    def bos_id(self) -> None:
        return None

    def eos_id(self) -> int:
        return 1


def _timed(run: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    run()
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), result


def _update_times(model: Qwen3, context: int, repeats: int) -> dict[str, float]:
    """An engine leaves part of an update to its next request, so one token is timed with and without."""
    states = itertools.cycle([jax.tree.map(jnp.copy, nnx.state(model)), nnx.state(model)])
    engine = jax_mpk.Engine(step_model(model, context=context), max_batch=1)
    rollout = Rollout(model, Numbers())

    def token() -> None:
        engine.submit([1], max_tokens=1).result()

    runs: dict[str, Callable[[], Any]] = {
        "update_params_ms": lambda: rollout.update_params(next(states), (nnx.Param,)),
        "update_weights_ms": lambda: engine.update_weights(next(states)),
        "token_ms": token,
        "update_and_token_ms": lambda: (engine.update_weights(next(states)), token()),
    }
    return {name: round(1e3 * _timed(run, repeats)[0], 2) for name, run in runs.items()}


def measure(shape: str, options: argparse.Namespace) -> dict[str, Any]:
    dtype, full = jnp.dtype(options.dtype), SHAPES[shape]()
    layers, vocabulary = options.layers or full.num_layers, options.vocabulary or full.vocab_size
    config = dataclasses.replace(
        full, num_layers=layers, vocab_size=vocabulary, dtype=dtype, param_dtype=dtype
    )
    model = create_dummy_model(Qwen3, config, dtype=dtype)

    draw = np.random.default_rng(0)
    lengths = draw.integers(options.prompt_tokens // 2, options.prompt_tokens, options.prompts) + 1
    prompts = [draw.integers(1, vocabulary, length).tolist() for length in lengths]
    texts = [Numbers().decode(prompt) for prompt in prompts for _ in range(options.samples)]
    # Tunix needs one at least, which a sample all but never meets.
    stops = list(range(1, 1 + max(1, vocabulary // (options.mean_tokens or vocabulary))))
    context = options.prompt_tokens + options.tokens
    asked = RolloutConfig(
        max_tokens_to_generate=options.tokens,
        max_prompt_length=options.prompt_tokens,
        kv_cache_size=context,
        temperature=1.0,
        eos_tokens=stops,
        return_logprobs=True,
    )

    def through(rollout: Any) -> Callable[[], int]:
        return lambda: sum(map(len, rollout.generate(texts, asked).logprobs))

    def own_family() -> Callable[[], int]:
        own = with_random_weights(
            abstract_model(shape, dtype, num_hidden_layers=layers, vocab_size=vocabulary)
        )
        engine = jax_mpk.Engine(own, max_batch=min(len(texts), MAX_BATCH), context=context)
        request = {"max_tokens": options.tokens, "stop_tokens": stops, "seed": 0, "progress": False}

        def run() -> int:
            drawn = engine.rollout(prompts, n=options.samples, **request)
            engine.release()
            return sum(len(completion.tokens) for completion in drawn.completions)

        return run

    cache = CacheConfig(context, layers, config.num_kv_heads, config.head_dim)
    samplers = {
        "rollout": lambda: through(Rollout(model, Numbers(), None, asked)),
        "tunix": lambda: through(VanillaRollout(model, Numbers(), cache)),
        "own_family": own_family,
    }
    figures: dict[str, Any] = {"shape": shape, "device": jax.devices()[0].device_kind, "rows": len(texts)}
    rates = {}
    for name, make in samplers.items():
        seconds, tokens = _timed(make(), options.repeats)
        figures |= {f"{name}_seconds": round(seconds, 4), f"{name}_tokens": tokens}
        rates[name] = tokens / seconds
    figures["speedup_over_tunix"] = round(rates["rollout"] / rates["tunix"], 3)
    figures["slowdown_from_own_family"] = round(rates["own_family"] / rates["rollout"], 3)
    return figures | _update_times(model, context, 4 * options.repeats)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--prompts", type=positive, default=16)
    parser.add_argument("--samples", type=positive, default=8, help="of each prompt")
    parser.add_argument("--prompt-tokens", type=positive, default=128, help="the most; the least is half")
    parser.add_argument("--tokens", type=positive, default=512, help="the most in a sample")
    parser.add_argument("--mean-tokens", type=positive, help="that a sample would have with no such limit")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--layers", type=positive, help="in place of the shape's own number")
    parser.add_argument("--vocabulary", type=positive, help="in place of the shape's own size")
    options = parser.parse_args(argv)
    for shape in options.shapes:
        print(json.dumps(measure(shape, options)), flush=True)


if __name__ == "__main__":
    main()
