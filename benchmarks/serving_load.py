"""Times any OpenAI server under a list of loads, and prints a row for each.

    python -m benchmarks.serving_load http://127.0.0.1:8000 1:512:256 64:1024:256 32:128:128:logprobs

A load is CLIENTS:PROMPT:ANSWER, in tokens, and then any of these, each after a colon:

  requests=N   how many in all. By default 3 for each client, which sends one as soon as its last has ended
  prefix=N     tokens that come before every prompt, the same in all, as a long system prompt is
  logprobs     at temperature 1, with each token's logprob, as for RL rollouts. By default decoding is greedy
  sampled      at temperature 0.7, with top_p 0.9

Prompts are random token ids, sent to /v1/completions. The same command sends every server the same requests,
so give another --seed to a server that has seen them, or its prefix cache will hold them.

  Tokens/s       output tokens over the whole run
  TTFT, TPOT     the median time to the first token, and the median time per output token after it
  Longest stall  the longest wait between two tokens of any request
  Ended early    answers that an end token cut short. Compare servers only where these are alike
"""

import argparse
import json
import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.serving_client import TEXT, Server, ServerError, named_server, server_parser

_SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9},
    "logprobs": {"temperature": 1, "logprobs": 0},
}
_COLUMNS = {
    "load": "Clients : prompt : answer",
    "tokens_per_s": "Tokens/s",
    "ttft_ms": "TTFT, ms",
    "tpot_ms": "TPOT, ms",
    "stall_ms": "Longest stall, ms",
    "ended_early": "Ended early",
}


@dataclass(frozen=True)
class Load:
    name: str
    clients: int
    prompt: int
    answer: int
    requests: int
    prefix: int = 0
    sampling: str = "greedy"

    @staticmethod
    def parse(text: str) -> "Load":
        sizes, options = text.split(":")[:3], text.split(":")[3:]
        if len(sizes) < 3 or not all(size.isdecimal() and int(size) for size in sizes):
            raise argparse.ArgumentTypeError(
                f"{text!r} must begin with CLIENTS:PROMPT:ANSWER, each 1 or more"
            )
        clients, prompt, answer = map(int, sizes)
        given: dict[str, Any] = {}
        for option in options:
            if counted := re.fullmatch(r"(requests|prefix)=([1-9][0-9]*)", option):
                key, value = counted[1], int(counted[2])
            else:
                key, value = "sampling", option
            if key in given or (key == "sampling" and option not in _SAMPLINGS):
                allowed = f"requests=N, prefix=N and one of {', '.join(_SAMPLINGS)}"
                raise argparse.ArgumentTypeError(f"{text!r} has {option!r}, but takes {allowed}")
            given[key] = value
        load = Load(text, clients, prompt, answer, **{"requests": 3 * clients} | given)
        if load.requests < clients:
            raise argparse.ArgumentTypeError(f"{text!r} has fewer requests than clients")
        return load

    def bodies(self, options: argparse.Namespace) -> list[dict[str, Any]]:
        rng, ids = random.Random(f"{options.seed} {self.name}"), range(*options.token_ids)
        prefix, common = rng.choices(ids, k=self.prefix), {"model": options.model} | _SAMPLINGS[self.sampling]

        def around(length: int) -> int:
            return max(1, round(length * (1 + rng.uniform(-options.spread, options.spread))))

        def body() -> dict[str, Any]:
            return {
                "prompt": prefix + rng.choices(ids, k=around(self.prompt)),
                "max_tokens": around(self.answer),
            }

        return [common | options.extra_body | body() for _ in range(self.requests)]


def measure(server: Server, load: Load, options: argparse.Namespace) -> dict[str, Any]:
    bodies = load.bodies(options)
    timings, seconds = server.run(TEXT, bodies, load.clients)
    tpots = [timing.tpot for timing in timings if timing.tpot is not None]
    tokens = [timing.tokens for timing in timings]
    return {
        "load": load.name,
        "requests": len(timings),
        "prompt_tokens": sum(timing.prompt_tokens for timing in timings),
        "tokens": sum(tokens),
        "tokens_per_s": round(sum(tokens) / seconds, 1),
        "ttft_ms": round(1e3 * statistics.median(timing.ttft for timing in timings), 1),
        "tpot_ms": round(1e3 * statistics.median(tpots), 2) if tpots else None,
        "stall_ms": round(1e3 * max(timing.stall for timing in timings), 1),
        "ended_early": sum(count < body["max_tokens"] for count, body in zip(tokens, bodies, strict=True)),
    }


def _warm_up(server: Server, options: argparse.Namespace) -> None:
    """A few short requests for each kind of sampling, which a server may compile on its first use."""
    for sampling in dict.fromkeys(load.sampling for load in options.loads):
        clients = min(4, max(load.clients for load in options.loads))
        load = Load(f"warm-up {sampling}", clients, 16, 8, clients, sampling=sampling)
        server.run(TEXT, load.bodies(options), clients)


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def _parse(argv: Sequence[str] | None) -> tuple[Server, argparse.Namespace]:
    parser = server_parser(__doc__)
    parser.add_argument("loads", nargs="+", type=Load.parse, metavar="load")
    parser.add_argument("--model", help="by default, the first that the server lists")
    parser.add_argument(
        "--spread",
        type=float,
        default=0.5,
        help="lengths vary by up to this fraction, so that clients drift apart",
    )
    parser.add_argument(
        "--token-ids",
        nargs=2,
        type=int,
        default=[200, 30_000],
        metavar=("FIRST", "END"),
        help="of the prompts",
    )
    parser.add_argument("--extra-body", type=_json_object, default={}, help='such as {"ignore_eos": true}')
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="a line for each load, in place of a table")
    options = parser.parse_args(argv)
    if not 0 <= options.spread < 1:
        parser.error("--spread must be at least 0, and less than 1")
    if not 0 <= options.token_ids[0] < options.token_ids[1]:
        parser.error("--token-ids must be a first id, and a larger one")
    return named_server(parser, options), options


def _print_row(cells: Sequence[Any]) -> None:
    texts = (cell if isinstance(cell, str) else "" if cell is None else f"{cell:,}" for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    server, options = _parse(argv)
    try:
        options.model = options.model or server.first_model()
        _warm_up(server, options)
        if not options.json:
            _print_row(list(_COLUMNS.values()))
            _print_row(["---"] * len(_COLUMNS))
        for load in options.loads:
            row = measure(server, load, options)
            if options.json:
                print(json.dumps(row), flush=True)
            else:
                _print_row([row[column] for column in _COLUMNS])
    except ServerError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
