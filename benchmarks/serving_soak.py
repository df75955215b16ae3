"""Follows the memory of `jax-mpk serve` through mixed requests, some of which hang up.

    python -m benchmarks.serving_soak http://127.0.0.1:8000

Each line is JSON, and the last is the growth over the second half of the requests: in the first, the prefix
cache and the allocators fill. The exit status is 1 if that is above --max-growth-mb, or if pages stay held.
"""

import asyncio
import contextlib
import json
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving_client import (
    CHAT,
    TEXT,
    Server,
    ServerError,
    named_server,
    require_done,
    server_parser,
)

# One token each, in a real vocabulary and in the synthetic one.
_WORDS = "the of and to in is it you he was for on are as his at be or one had by but not all we can".split()  # noqa: SIM905
_SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
    {"temperature": 1, "min_p": 0.05, "repetition_penalty": 1.1},
    {"temperature": 0, "presence_penalty": 0.5, "frequency_penalty": 0.5},
]
_SOAK_REPORTS = 10


def connect(server: Server) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.AsyncClient(
        base_url=server.root, headers=server.headers, limits=limits, timeout=server.timeout, trust_env=False
    )


async def metrics(client: httpx.AsyncClient) -> dict[str, float]:
    await _require_success(response := await client.get("/metrics"))
    if "jax_mpk_" not in response.text:
        raise ServerError(f"{client.base_url} does not have the metrics of `jax-mpk serve`.")
    families = text_string_to_metric_families(response.text)
    return {each.name.removeprefix("jax_mpk_"): each.value for family in families for each in family.samples}


def random_text(rng: random.Random, words: int) -> str:
    return "".join(f" {word}" for word in rng.choices(_WORDS, k=words))


def messages(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


async def _require_success(response: httpx.Response) -> None:
    if response.is_error:
        raise ServerError(f"The server answered {response.status_code}: {(await response.aread()).decode()}")


def _mixed_request(rng: random.Random, words: int, tokens: int) -> tuple[str, dict[str, Any]]:
    """Most prompts and answers are short, and a third of the prompts begin alike."""
    start = random_text(random.Random(rng.randrange(4)), words // 8) if rng.random() < 1 / 3 else ""
    text = start + random_text(rng, round((words - words // 8) ** rng.random()))
    body = rng.choice(_SAMPLINGS) | {
        "max_tokens": round(tokens ** rng.random() ** 0.5),
        "stream": rng.random() < 0.7,
        "n": 2 if rng.random() < 0.05 else 1,
        "stop": [" ab", "zz", "\n\n"] if rng.random() < 0.3 else None,
    }
    is_rated = rng.random() < 0.1
    if rng.random() < 0.3:
        return TEXT, body | {"prompt": text, "logprobs": 5 if is_rated else None}
    return CHAT, body | {"messages": messages(text), "logprobs": is_rated, "top_logprobs": 5 * is_rated}


async def _ask(client: httpx.AsyncClient, path: str, body: dict[str, Any], hangs_up: bool) -> str:
    if hangs_up and not body["stream"]:
        with contextlib.suppress(httpx.ReadTimeout):
            await _require_success(await client.post(path, json=body, timeout=httpx.Timeout(600, read=0.02)))
            return "answered"
        return "hung_up"
    async with client.stream("POST", path, json=body) as response:
        await _require_success(response)
        if hangs_up:
            return "hung_up"
        data = await response.aread()
    if body["stream"]:
        require_done(data)
    return "answered"


async def soak(
    client: httpx.AsyncClient,
    report: Callable[[dict[str, Any]], None],
    *,
    requests: int,
    clients: int,
    words: int,
    tokens: int,
    seconds: float = math.inf,
) -> None:
    """Reports the server's memory as it goes, and once more when all is done. A failure ends it."""
    rng, outcomes, began = random.Random(0), Counter[str](), time.perf_counter()
    tickets = iter(range(requests))

    async def measure() -> None:
        counts, now = {"requests": outcomes.total(), "hung_up": outcomes["hung_up"]}, await metrics(client)
        device = now.get("device_bytes")
        report(
            counts
            | {
                "seconds": round(time.perf_counter() - began, 1),
                "host_mb": round(now["process_resident_memory_bytes"] / 1e6, 1),
                "device_mb": device and round(device / 1e6, 1),
                "pages_held": int(now["pages_held"]),
                "compilations": int(now["compilations_total"]),
            }
        )

    async def keep_asking() -> None:
        for _ in tickets:
            if time.perf_counter() - began > seconds:
                return
            outcome = await _ask(client, *_mixed_request(rng, words, tokens), hangs_up=rng.random() < 0.1)
            outcomes[outcome] += 1
            if outcomes.total() % max(1, requests // _SOAK_REPORTS) == 0 and outcomes.total() < requests:
                await measure()

    await measure()
    await asyncio.gather(*(keep_asking() for _ in range(clients)))
    for _ in range(100):  # the rows of those that hung up last take a moment to end
        now = await metrics(client)
        if not now["running"] + now["waiting"]:
            break
        await asyncio.sleep(0.1)
    await measure()


def growth(reports: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """From the middle of a soak to its end. A server without a GPU has no figure for one."""
    last = reports[-1]
    middle = [each for each in reports if 2 * each["requests"] <= last["requests"]][-1]
    return {
        f"{where}_growth_mb": last[f"{where}_mb"] and round(last[f"{where}_mb"] - middle[f"{where}_mb"], 1)
        for where in ("host", "device")
    }


def require_flat(reports: Sequence[dict[str, Any]], most_mb: float) -> None:
    if held := reports[-1]["pages_held"]:
        raise SystemExit(f"{held} pages of the KV cache are still held, though every request has ended.")
    for name, grown in growth(reports).items():
        if grown is not None and grown > most_mb:
            raise SystemExit(f"{name} is {grown}, which is above --max-growth-mb {most_mb:g}.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = server_parser(__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--words", type=int, default=3000, help="in the longest prompt, about a token each")
    parser.add_argument("--tokens", type=int, default=128, help="in the longest answer")
    parser.add_argument("--max-growth-mb", type=float, default=32)
    options = parser.parse_args(argv)
    sizes = {name: getattr(options, name) for name in ("requests", "clients", "words", "tokens")}
    if min(sizes.values()) < 1:
        parser.error("--requests, --clients, --words and --tokens must be 1 or more")
    server, reports = named_server(parser, options), list[dict[str, Any]]()

    def report(row: dict[str, Any]) -> None:
        reports.append(row)
        print(json.dumps(row), flush=True)

    async def run() -> None:
        async with connect(server) as client:
            await soak(client, report, **sizes)

    try:
        asyncio.run(run())
    except ServerError as error:
        raise SystemExit(str(error)) from None
    except httpx.HTTPError as error:
        raise SystemExit(f"The request to {server.url} failed: {error!r}.") from None
    print(json.dumps(growth(reports)))
    require_flat(reports, options.max_growth_mb)


if __name__ == "__main__":
    main()
