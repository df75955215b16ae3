"""Times the host's work on each route of the server, for a request and for a streamed token.

    python -m benchmarks.serving_routes --model HuggingFaceTB/SmolLM2-135M-Instruct

The application is called in this process, with no socket. No model runs: a fixed answer is replayed, each
token as soon as the last has been sent, so that every token takes an event of its own. Each line is JSON.

  request_us  the CPU time of a request with --turns turns, --tools tools and an answer of one token
  token_us    what each later token adds, its detokenising included
"""

import argparse
import asyncio
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.types import ASGIApp, Message

from jax_mpk.generation import Engine, Request
from jax_mpk.generation.statistics import Totals
from jax_mpk.models import load
from jax_mpk.models.tokenizer.chat_template import ChatTemplate
from jax_mpk.serve import Limits
from jax_mpk.serve.app import app_of
from jax_mpk.serve.service import Service

_TEXT = "The sky is blue because the air scatters short waves more than long ones"
_SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": _TEXT}}}


class Replay(Engine):
    """Gives its one request a token whenever it is told to."""

    def add(self, request: Request) -> Request:
        self._request, self._tokens = request, itertools.cycle(self.answer)
        return request

    def advance(self) -> None:
        if not (request := self._request).is_done:
            if finish := request.accept(next(self._tokens), None, 0, self.context):
                request.finish(finish, Totals().statistics("replay", False, 0, None))
            request.announce()


def bodies(options: argparse.Namespace, tokens: int) -> Iterator[tuple[str, dict[str, Any]]]:
    messages = [
        {"role": ("user", "assistant")[at % 2], "content": _TEXT} for at in range(2 * options.turns - 1)
    ]
    strict = {"strict": True} if options.strict else {}
    named = [{"name": f"tool_{at}", "description": _TEXT} | strict for at in range(options.tools)]
    functions = [{"type": "function", "function": each | {"parameters": _SCHEMA}} for each in named]
    flat = [{"type": "function", **each["function"]} for each in functions]
    schemas = [each | {"input_schema": _SCHEMA} for each in named]
    yield "/v1/chat/completions", {"messages": messages, "tools": functions, "max_tokens": tokens}
    yield "/v1/completions", {"prompt": "\n".join(each["content"] for each in messages), "max_tokens": tokens}
    yield "/v1/responses", {"input": messages, "tools": flat, "max_output_tokens": tokens}
    yield "/v1/messages", {"messages": messages, "tools": schemas, "max_tokens": tokens}


async def cpu_seconds(app: ASGIApp, engine: Replay, path: str, body: dict[str, Any]) -> float:
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body | {"stream": True}).encode()})

    async def send(message: Message) -> None:
        if message.get("status", 200) != 200:
            raise RuntimeError(f"{path} answered {message['status']}.")
        engine.advance()

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    began = time.process_time()
    async with asyncio.timeout(60):  # a token that sends no event would never be followed
        await app(scope, inbox.get, send)
    return time.process_time() - began


async def measure(options: argparse.Namespace) -> None:
    model = load(options.model)
    template = model.tokenizer.template
    if not template.reads("tools"):
        model.tokenizer.template = ChatTemplate("{{ tools | tojson if tools }}" + template.source, {})
    engine = Replay(model, engine="xla", max_batch=1)
    answer = model.tokenizer.encode(f" {_TEXT}", add_special_tokens=False)
    engine.answer = [token for token in answer if model.tokenizer.decode([token]).strip()]  # spaces are held
    service = Service(engine, "benchmark", Limits())
    service._is_running = True  # without the warm-up of an engine that never runs
    app, least = app_of(service, None), dict[tuple[str, int], float]()
    for _, tokens in itertools.product(range(options.rounds), (1, 1 + options.tokens)):
        for path, body in bodies(options, tokens):
            seconds = min([await cpu_seconds(app, engine, path, body) for _ in range(3)])  # the first is cold
            least[path, tokens] = min(seconds, least.get((path, tokens), seconds))
    for path in dict.fromkeys(path for path, _ in least):
        short, long = least[path, 1], least[path, 1 + options.tokens]
        token_us = round(1e6 * (long - short) / options.tokens, 1)
        print(json.dumps({"route": path, "request_us": round(1e6 * short), "token_us": token_us}))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, help="a checkpoint with a chat template")
    parser.add_argument("--turns", type=int, default=1, help="messages of the user")
    parser.add_argument("--tools", type=int, default=0)
    parser.add_argument("--strict", action="store_true", help="the tools' calls are bound by a grammar")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=30, help="the quickest of them counts")
    asyncio.run(measure(parser.parse_args(arguments)))


if __name__ == "__main__":
    main()
