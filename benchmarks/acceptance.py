"""Measures a draft's acceptance and speed-up, on 50 model-written prompts of chat, code and arithmetic.

    jax-mpk train-draft --out draft
    python -m benchmarks.acceptance --draft draft

Each prompt is answered greedily and alone. No training is given these prompts.

  tokens_per_round  the tokens that a step gives where every step speculates, on all prompts and by kind
  always_speedup    then, the speed against plain decoding, prefill included
  speedup           the same as the engine runs by default, with plain steps where speculation does not pay

For a block draft, the first line is for the chain of its likeliest tokens, computed without the engine.
"""

import argparse
import json
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_mpk
from jax_mpk.cli.options import DEFAULT_MODEL
from jax_mpk.models import BlockDraft, Span

PROMPTS = {
    "chat": """
Why does bread go stale faster in the fridge than on the counter?
My neighbour's dog barks all night. How should I bring it up politely?
Draft a two-paragraph cover letter for a junior gardener's job.
Outline a weekend in Lisbon for someone who dislikes museums.
What did the printing press change about everyday life in Europe?
Make up a bedtime story about an otter who is afraid of water.
Pros and cons of renting a flat with friends, please.
Explain to a ten-year-old how vaccines work.
I have eggs, spinach and half an onion. What can I cook?
How are a comet and an asteroid different?
Turn this into a formal apology: sorry, forgot about the meeting, my bad.
Give me a four-week plan to run five kilometres without stopping.
What questions should I ask before buying a second-hand bicycle?
Describe the water cycle, step by step.
Is it better to learn piano or guitar as an adult, and why?
Compose a short toast for my sister's graduation.
What causes inflation, and what can a central bank do about it?
""",
    "code": """
Write a Python function that merges two sorted lists into one sorted list.
In Python, count how often each word occurs in a text file.
Show a Python class for a stack with push, pop and peek.
Give me a regular expression for dates like 2024-03-09, and explain it.
Write a SQL query for the three customers with the highest total orders.
How do I remove duplicates from a JavaScript array and keep the order?
Implement binary search in C.
Write a shell script that renames every .jpeg file in a folder to .jpg.
Check in Python whether the brackets in a string are balanced.
What is wrong with this? def mean(xs): return sum(xs) / len(xs) + 1
Write a Python generator of the prime numbers below n.
Read a CSV file with pandas and print the average of its price column.
Write a Java method that reverses a linked list.
Make an HTML form with a name, an email address and a submit button.
Write a Python decorator that prints how long a function took.
Transpose a matrix in Python without any library.
Convert a Roman numeral to an integer in Python.
""",
    "arithmetic": """
A baker sells 48 rolls at 75 cents each. How many dollars does she take?
Work out 37 times 24, step by step.
Priya reads 18 pages a day. How many days does a book of 414 pages take her?
A coat costs $120 and is 35% off. What is its price now?
Solve 5x - 7 = 3x + 11.
A tank holds 90 litres and loses 4 litres an hour. How much is left after 13 hours?
Add 3/8 and 5/12.
What is the average of 14, 22, 9, 31 and 19?
A garden is 12 metres long and 7 metres wide. Find its area and its perimeter.
Ben is three times as old as Ana, and together they are 48. How old is each?
A cyclist covers 63 kilometres in 3.5 hours. What is her average speed?
How much interest does $2,500 earn in 4 years at 3% simple interest?
Find the greatest common divisor of 84 and 126.
Six friends share a bill of $141 and add a tip of $15. What does each pay?
A bag has 5 red and 7 blue marbles. What is the chance of drawing two red ones?
How many minutes are there in 3 days and 5 hours?
""",
}


@jax.jit
def _context(draft: BlockDraft, target: Any, tokens: jax.Array) -> Any:
    heard, length = {}, tokens.shape[1]
    span = Span.causal(jnp.zeros(1, int), length, length)._replace(listener=heard.__setitem__)
    target.forward(tokens, span, target.empty_cache(1, length))
    features = draft.fuse(target, [heard[tap] for tap in draft.taps])
    return draft.store(target, features, tokens, span, draft.empty_cache(1, length))


@jax.jit
def _chain(draft: BlockDraft, target: Any, token: jax.Array, position: jax.Array, cache: Any) -> jax.Array:
    chain = [token]
    for logits in draft.logits(target, draft(target, token[None], position[None], cache)[0][0]):
        bias = draft.transition(chain[-1])
        chain.append(draft.token_ids((logits if bias is None else logits + bias).argmax()))
    return jnp.stack(chain[1:])


def chain_rounds(
    draft: BlockDraft, target: Any, tokens: Sequence[int], prompt_length: int, context: int
) -> int:
    """How many rounds a greedy chain takes to give a greedy text."""
    padded = np.pad(np.int32(tokens), (0, context + draft.depth - len(tokens)))
    cache, anchor, rounds = _context(draft, target, padded[None]), prompt_length - 1, 0
    while anchor < len(tokens) - 1:
        chain = np.array(_chain(draft, target, padded[anchor], np.int32(anchor), cache))
        anchor += 1 + (chain == padded[anchor + 1 :][: draft.depth]).cumprod().sum()
        rounds += 1
    return rounds


def _answer(model: Any, prompts: Sequence[str], most: int, **options: Any) -> tuple[list[Any], float]:
    """The finished requests, and the tokens a second."""
    engine = jax_mpk.Engine(model, max_batch=1, **options)
    engine.warm_up()
    began, requests = time.perf_counter(), []
    for prompt in prompts:
        requests.append(engine.submit(prompt, max_tokens=most))
        requests[-1].result()
        while engine.step():  # what ran on past a stop token must not count for the next request
            pass
    return requests, sum(len(request.tokens) for request in requests) / (time.perf_counter() - began)


def _by_kind(kinds: Sequence[str], tokens: Sequence[float], rounds: Sequence[float]) -> dict[str, float]:
    chosen = {"tokens_per_round": np.full(len(kinds), True)} | {
        kind: np.array(kinds) == kind for kind in PROMPTS
    }
    return {name: round(np.dot(tokens, own) / max(np.dot(rounds, own), 1), 2) for name, own in chosen.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--tree-sizes", nargs="*", type=int, default=[16, 32])
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--each", type=int, help="only so many prompts of each kind")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--engine", choices=["mpk", "xla"], default="mpk")
    options = parser.parse_args(argv)

    model, draft = (jax_mpk.load(name, options.dtype) for name in (options.model, options.draft))
    chosen = [
        (kind, line) for kind, lines in PROMPTS.items() for line in lines.strip().splitlines()[: options.each]
    ]
    kinds, prompts = zip(*chosen, strict=True)
    context = min(options.max_tokens + 256, model.context)
    common = {"most": options.max_tokens, "context": context, "engine": options.engine}
    plain, plain_speed = _answer(model, prompts, **common)
    if isinstance(draft, BlockDraft):
        served = draft.for_serving(model)
        rounds = [
            chain_rounds(served, model, [*own.prompt, *own.tokens], len(own.prompt), context) for own in plain
        ]
        row = _by_kind(kinds, [len(own.tokens) for own in plain], rounds)
        print(json.dumps({"chain": draft.depth} | row), flush=True)
    for size in options.tree_sizes:
        always, always_speed = _answer(model, prompts, **common, draft=draft, tree_size=size, guess_cost=0)
        speed = _answer(model, prompts, **common, draft=draft, tree_size=size)[1]
        counts = [request.result().statistics for request in always]
        rounds = [own.tokens / own.tokens_per_step if own.tokens else 0 for own in counts]
        row = _by_kind(kinds, [own.tokens for own in counts], rounds)
        row |= {
            "plain_tokens_per_s": round(plain_speed, 1),
            "always_speedup": round(always_speed / plain_speed, 2),
        }
        print(json.dumps({"tree_size": size} | row | {"speedup": round(speed / plain_speed, 2)}), flush=True)


if __name__ == "__main__":
    main()
