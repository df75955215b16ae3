"""Times `jax-mpk serve` with all its clients asking at once, beside the engine's own counters."""

import random
import statistics
from typing import Any

import httpx

from benchmarks.serving_client import CHAT, Server, Timing
from benchmarks.serving_soak import messages, metrics, random_text


async def time_rounds(
    client: httpx.AsyncClient, clients: int, words: int, tokens: int, rounds: int, sampling: dict[str, Any]
) -> dict[str, Any]:
    """In each round all the clients ask at once, each with a prompt that is in no cache."""
    rng, sampling = random.Random(f"{clients}{sampling}"), sampling | {"repetition_penalty": 1}

    def together(most: int) -> tuple[list[Timing], float]:
        asked = [{"messages": messages(random_text(rng, words)), "max_tokens": most} for _ in range(clients)]
        return Server(str(client.base_url)).run(CHAT, [sampling | body for body in asked], clients)

    together(min(tokens, 64))  # warms the server up
    before, runs = await metrics(client), [together(tokens) for _ in range(rounds)]
    found, after = [timing for timings, _ in runs for timing in timings], await metrics(client)
    seconds = sum(own for _, own in runs)
    firsts, gaps, _, prompts, lengths = zip(*found, strict=True)
    spent = {name: after[name] - before[name] for name in after}
    return {
        "clients": clients,
        "position": round(statistics.mean(prompts) + statistics.mean(lengths) / 2),
        "first_token_ms": round(1e3 * statistics.median(firsts), 1),
        "worst_first_token_ms": round(1e3 * max(firsts), 1),
        "tokens_per_s": round(sum(lengths) / seconds, 1),
        "token_us": round(1e6 * statistics.median(gaps), 1),
        "best_token_us": round(1e6 * min(gaps), 1),
        "engine_step_us": round(1e6 * spent["decode_seconds_total"] / spent["steps_total"], 1),
        "engine_prefill_ms": round(1e3 * spent["prefill_seconds_total"] / len(found), 1),
    }
