"""What a request may take of the server's memory and time, with the application called in this process."""

import asyncio
import json
import socket
import threading

import pytest
from servers import FLOOD, HELLO, LONG, cue

import jax_mpk
from jax_mpk.models import Tokenizer
from jax_mpk.models.tokenizer.chat_template import ChatTemplate
from jax_mpk.serve import Limits, api_requests, listener
from jax_mpk.serve.app import app_of
from jax_mpk.serve.service import Service


@pytest.fixture(scope="module")
def engine(conversing):
    with jax_mpk.Engine(jax_mpk.load(conversing), engine="xla", max_batch=1, context=256) as engine:
        yield engine


@pytest.fixture
def serve(engine):
    def application(tool_call_format=None, **limits):
        service = Service(engine, "tiny", Limits(**limits), tool_call_format=tool_call_format)
        service._is_running = True  # the engine runs already, and compiles only what these tests need
        return app_of(service, None)

    return application


class Client:
    """It sends a body, or only begins to, and reads its answer only while `reads` is set."""

    def __init__(self, app, body, *, path=None, finishes=True, reads=True):
        is_chat = isinstance(body, dict) and "messages" in body
        path = path or ("/v1/chat/completions" if is_chat else "/v1/completions")
        self.status, self.text, self.is_complete = None, "", False
        self.reads, self._inbox = asyncio.Event(), asyncio.Queue()
        if reads:
            self.reads.set()
        self.upload(body if isinstance(body, bytes) else json.dumps(body).encode(), finishes)
        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        self.ended = asyncio.create_task(app(scope, self._inbox.get, self._send))

    def upload(self, data, finishes):
        self._inbox.put_nowait({"type": "http.request", "body": data, "more_body": not finishes})

    def hang_up(self):
        self._inbox.put_nowait({"type": "http.disconnect"})

    async def answer(self):
        await asyncio.wait_for(self.ended, 300)  # which only keeps a fault from hanging the run
        return self.status, self.is_complete

    async def _send(self, message):
        self.status = message.get("status", self.status)
        if "body" in message:
            await self.reads.wait()
            self.text += message["body"].decode()
            self.is_complete = not message.get("more_body")


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_an_upload_has_a_deadline_that_trickling_does_not_extend(serve):
    async def main():
        client = Client(serve(client_timeout=0.05), b" ", finishes=False)
        while not client.ended.done():
            client.upload(b" ", finishes=False)
            await asyncio.sleep(0.005)
        assert await client.answer() == (408, True)

    asyncio.run(main())


def test_stalled_uploads_give_way_to_newer_ones(serve):
    async def main():
        app, clients = serve(max_buffered_bytes=2500), []
        for _ in range(4):
            clients.append(Client(app, b" " * 1000, finishes=False))
            await settle()
        assert [client.status for client in clients] == [429, 429, None, None]
        for client in clients[2:]:
            client.upload(b'{"prompt": ":"}', finishes=True)
            assert await client.answer() == (200, True)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ":"}),
        ("/v1/completions", {"prompt": ":", "stream": True}),
        ("/v1/responses", {"input": "a", "stream": True}),
        ("/tokenize", {"prompt": ":"}),
    ],
)
def test_an_unread_answer_has_a_deadline(serve, path, body, caplog):
    async def main():
        client = Client(serve(client_timeout=0.05), body, path=path, reads=False)
        assert await client.answer() == (200, False)

    asyncio.run(main())
    assert "nothing was read for 0.05 seconds" in caplog.text


def test_unread_answers_give_way_to_newer_ones(serve):
    async def main():
        app, clients = serve(max_buffered_bytes=5 * len(LONG)), []
        for _ in range(3):
            clients.append(Client(app, FLOOD | {"max_tokens": 2}, reads=False))
            while clients[-1].status is None:
                await asyncio.sleep(0.005)
        assert await clients[0].answer() == (200, False)
        for client in clients[1:]:
            client.reads.set()
            assert await client.answer() == (200, True)
            assert json.loads(client.text)["choices"][0]["text"] == LONG * 2

    asyncio.run(main())


def test_an_answer_beyond_the_bound_reaches_a_client_that_reads(serve):
    async def main():
        client = Client(serve(max_buffered_bytes=1000), FLOOD | {"max_tokens": 9})
        assert await client.answer() == (200, True)
        assert json.loads(client.text)["choices"][0]["text"] == LONG * 9

    asyncio.run(main())


def test_large_bodies_hold_up_no_small_one_and_end_with_their_clients(serve, monkeypatch):
    usual, began, cancelled = Tokenizer.encode_chat, threading.Semaphore(0), []

    def stalling(self, messages, variables, limit, **options):
        if messages != HELLO:
            began.release()
            cancelled.append(limit.cancelled.wait(300))
        return usual(self, messages, variables, limit=limit, **options)

    async def main():
        app = serve()
        large = [Client(app, {"messages": [{"role": "user", "content": "a" * 300_000}]}) for _ in range(5)]
        await asyncio.to_thread(lambda: began.acquire() and began.acquire())
        assert await Client(app, {"messages": HELLO}).answer() == (200, True)
        for client in reversed(large):
            client.hang_up()
            assert await client.answer() == (400, True)
        while len(cancelled) < 2:
            await asyncio.sleep(0.005)

    monkeypatch.setattr(Tokenizer, "encode_chat", stalling)
    asyncio.run(main())
    assert cancelled == [True, True] and not began.acquire(blocking=False)


def test_slow_grammars_hold_up_no_plain_request(serve, monkeypatch):
    usual, began, may_end = api_requests.Request, threading.Semaphore(0), threading.Event()

    def compiling_slowly(*given, **options):
        if "structured_outputs" in options:
            began.release()
            may_end.wait(300)
        return usual(*given, **options)

    async def main():
        app = serve()
        bound = [Client(app, {"prompt": ":", "guided_choice": ["Yes"]}) for _ in range(12)]
        await asyncio.to_thread(lambda: [began.acquire() for _ in range(4)])
        assert await Client(app, {"messages": HELLO}).answer() == (200, True)
        assert not began.acquire(blocking=False)
        may_end.set()
        for client in bound:
            await client.answer()
            assert json.loads(client.text)["choices"][0]["text"] == "Yes"

    monkeypatch.setattr(api_requests, "Request", compiling_slowly)
    try:
        asyncio.run(main())
    finally:
        may_end.set()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "a" * 10**6}),
        ("/detokenize", {"tokens": [1] * (2**18 + 1)}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "call_id": "a"}] * 256}),
    ],
    ids=range(3),
)
def test_far_too_many_tokens_are_refused_on_any_route(serve, path, body):
    async def main():
        client = Client(serve(), body, path=path)
        assert await client.answer() == (400, True)
        error = json.loads(client.text)["error"]
        assert (error["code"], [error["param"]]) == ("context_length_exceeded", list(body))

    asyncio.run(main())


@pytest.mark.parametrize(
    "fields", [{"logit_bias": dict.fromkeys(range(300), 1)}, {"prompt_logprobs": 20}], ids=range(2)
)
def test_many_choices_cannot_multiply_a_small_body(serve, fields):
    async def main():
        client = Client(serve(max_queue=1000), {"prompt": "a" * 250, "n": 1000} | fields)
        assert await client.answer() == (400, True)
        error = json.loads(client.text)["error"]
        assert [error["param"]] == list(fields) and "together may have" in error["message"]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("body", "method"), [({"messages": HELLO}, "encode_chat"), ({"prompt": ":"}, "encode")]
)
def test_a_prompt_is_tokenised_once_for_all_its_choices(serve, body, method, monkeypatch):
    usual, calls = getattr(Tokenizer, method), []
    monkeypatch.setattr(Tokenizer, method, lambda *given, **more: calls.append(1) or usual(*given, **more))

    async def main():
        client = Client(serve(), body | {"n": 3})
        await client.answer()
        assert len(json.loads(client.text)["choices"]) == 3

    asyncio.run(main())
    assert len(calls) == 1


@pytest.mark.parametrize(("call_format", "reason"), [("hermes", "tool_calls"), ("harmony", "stop")])
def test_the_server_may_be_told_the_format_of_calls(serve, call_format, reason):
    async def main():
        tools = [{"type": "function", "function": {"name": "date"}}]
        client = Client(serve(call_format), {"messages": HELLO, "tools": tools} | cue("*")["extra_body"])
        await client.answer()
        assert json.loads(client.text)["choices"][0]["finish_reason"] == reason

    asyncio.run(main())


SECRET = "My secret"


@pytest.mark.parametrize(
    ("fields", "logged"),
    [
        ({"prompt": SECRET * 50_000}, "400 context_length_exceeded, field prompt."),
        (
            {"messages": [{"role": "user", "content": SECRET}] * 256},
            "context_length_exceeded, field messages.",
        ),
        ({"messages": [{"role": SECRET}]}, "400 invalid_value, field messages[0].role."),
        ({"prompt": "a", "model": SECRET}, "404 model_not_found, field model."),
        ({"prompt": "a", "temprature": SECRET}, "field temprature."),
        ({"prompt": "a", SECRET: 1}, "field (withheld)."),
        (
            {
                "messages": [{"role": "user", "content": SECRET}],
                "chat_template_kwargs": {"quote": 1, SECRET: 1},
            },
            "400 invalid_value, field messages.",
        ),
        (SECRET.encode(), "(route /v1/completions): 400 invalid_json."),
    ],
    ids=range(8),
)
def test_a_refusal_is_logged_with_its_field_and_without_its_text(serve, fields, logged, caplog):
    async def main():
        await Client(serve(), fields).answer()

    asyncio.run(main())
    assert caplog.messages[-1].endswith(logged) and "secret" not in caplog.text


def test_a_part_that_the_template_drops_is_the_field_at_fault(serve, engine, monkeypatch, caplog):
    monkeypatch.setattr(engine.model.tokenizer, "template", ChatTemplate("{{ messages[0].content }}", {}))

    async def main():
        client = Client(serve(), {"messages": [*HELLO, {"role": "assistant", "content": "a"}]})
        assert await client.answer() == (400, True)
        assert json.loads(client.text)["error"]["param"] == "messages[1].content"

    asyncio.run(main())
    assert caplog.messages[-1].endswith("field messages[1].content.")


def test_a_connection_whose_headers_never_end_is_closed(monkeypatch):
    monkeypatch.setattr(listener, "_KEEP_ALIVE_SECONDS", 0.1)
    with listener.Listener("127.0.0.1", 0) as port:
        address = "127.0.0.1", int(port.url.rpartition(":")[2])
        with socket.create_connection(address, timeout=300) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: te")
            assert connection.recv(1) == b""
