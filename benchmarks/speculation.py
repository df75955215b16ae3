"""Measures speculation's acceptance and speed-up on real weights, for prose and for a copy-heavy prompt.

    python -m benchmarks.speculation
    python -m benchmarks.speculation --model openai-community/gpt2 --draft distilbert/distilgpt2

Models are hub names or folders. Without a draft, the guesses come from lookup. Each line compares decoding
speed with plain decoding of the same prompt under the same engine.

  speedup, tokens_per_step  as the engine runs: it takes plain steps while guessing does not pay
  guessing_share            the share of its steps that guessed
  guess_cost                what it took a guessing step to cost, in plain steps
  always_...                the same figures where every step guesses
  same_text, repeatable     whether the text is the plain text, and the same in every run
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from typing import Any

import jax_mpk
from jax_mpk.cli.options import DEFAULT_MODEL
from jax_mpk.generation import Completion
from jax_mpk.generation.served import require_tokenizer
from jax_mpk.models import Decoder

_PASSAGE = (
    "The lighthouse stood on a spit of grey rock, two miles from the nearest village. Its keeper rose at "
    "four each morning to trim the wicks, wind the clockwork and write the state of the sea in a green "
    "ledger. In winter the supply boat came only once a month, bringing oil, flour, tea and a bundle of old "
    "newspapers, which he read in order, one a day, so that the world's news reached him steadily but five "
    "weeks late. When the light was made automatic in 1931, he moved inland, and kept bees until the "
    "end of his life."
)
# Each as an instruction for a chat model, and as a beginning for a base model.
PROMPTS = {
    "prose": (
        "Write a story about a lighthouse keeper who finds a message in a bottle.",
        "The lighthouse keeper found the bottle on a grey morning in March, and",
    ),
    "copy": (
        f"Repeat this passage word for word.\n\n{_PASSAGE}",
        f"First draft:\n{_PASSAGE}\n\nFinal draft:\nThe lighthouse stood on a spit",
    ),
}


def _in_turns(
    model: Decoder, prompt: str, repeats: int, settings: Sequence[dict[str, Any]]
) -> list[list[Completion]]:
    """The runs of each setting, after one to warm up. They take turns, so that a slow spell meets all."""
    rounds = [[jax_mpk.generate(model, prompt, **one) for one in settings] for _ in range(1 + repeats)]
    return [list(runs) for runs in zip(*rounds[1:], strict=True)]


def _speed(runs: Sequence[Completion]) -> float:
    """The median of the tokens kept a second."""
    return statistics.median(len(run.tokens) / run.statistics.decode_seconds for run in runs)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft")
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--tree-sizes", nargs="+", type=int, default=[4, 8, 16])
    parser.add_argument("--max-tokens", type=int, default=112, help="by default, a little under the passage")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--engine", choices=["mpk", "xla"], default="mpk")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--show-text", action="store_true")
    options = parser.parse_args(argv)
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")

    model = jax_mpk.load(options.model, options.dtype)
    method = (
        {"draft": jax_mpk.load(options.draft, options.dtype)} if options.draft else {"speculate": "lookup"}
    )
    common = {name: getattr(options, name) for name in ("max_tokens", "temperature", "engine")}
    common["seed"] = 0 if options.temperature else None  # with a seed, the cost is estimated in 16 bits
    for name in options.prompts:
        prompt = PROMPTS[name][require_tokenizer(model).template is None]
        for size in options.tree_sizes:
            guessing = common | method | {"tree_size": size}
            settings = [common, guessing, guessing | {"guess_cost": 0}]
            plain, paced, always = _in_turns(model, prompt, options.repeats, settings)
            if options.show_text and size == options.tree_sizes[0]:
                print(json.dumps({"prompt": name, "text": plain[0].text}))
            counts = paced[0].statistics
            row = {
                "prompt": name,
                "tree_size": size,
                "tokens": len(paced[0].tokens),
                "tokens_per_step": round(counts.tokens_per_step, 2),
                "guessing_share": round(counts.guessing_steps / counts.steps, 2),
                "guess_cost": counts.guess_cost,
                "plain_tokens_per_s": round(_speed(plain), 1),
                "tokens_per_s": round(_speed(paced), 1),
                "speedup": round(_speed(paced) / _speed(plain), 2),
                "always_tokens_per_step": round(always[0].statistics.tokens_per_step, 2),
                "always_speedup": round(_speed(always) / _speed(plain), 2),
                "same_text": paced[0] == plain[0],
                "repeatable": all(run == paced[0] for run in paced),
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
