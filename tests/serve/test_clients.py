"""Many clients at once, and clients that hang up or stop reading."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import ENDLESS, FLOOD, HELLO, LONG, launched
from tiny_checkpoints import write_checkpoint, write_json

import jax_mpk


def cancelled(server):
    return server.metric("choices_total", finish_reason="cancelled")


@pytest.mark.backend
def test_nine_clients_at_once_of_which_three_hang_up(tmp_path):
    write_checkpoint(tmp_path, max_position_embeddings=2**16)
    write_json(tmp_path / "generation_config.json", {"do_sample": True, "top_k": 3, "temperature": 1.5})
    together = threading.Barrier(9)

    def question(number):
        return f"Question {number}" + "?" * 9 * number

    def client(number):
        options = {"messages": [{"role": "user", "content": question(number)}], "temperature": 0}
        together.wait()
        if number % 3 == 0:
            return server.chat(**options, max_tokens=40).choices[0].message.content
        with server.chat(**options, max_tokens=40 if number % 3 == 1 else None, stream=True) as stream:
            texts = (chunk.choices[0].delta.content or "" for chunk in stream)
            return "".join(texts) if number % 3 == 1 else next(filter(None, texts))[:40]

    with launched(tmp_path, "--max-batch 4 --batch-size 4 --prefill-chunk 32 --page-size 16") as server:
        model = jax_mpk.load(tmp_path)
        alone = [jax_mpk.generate(model, question(at), max_tokens=40, engine="xla").text for at in range(9)]
        server.wait_until_healthy()
        with ThreadPoolExecutor(9) as threads:
            for number, text in enumerate(threads.map(client, range(9))):
                assert text == alone[number][: len(text) if number % 3 == 2 else None]
        server.wait_for(running=0, waiting=0, pages_held=0)
        assert (cancelled(server), server.metric("first_token_seconds_count")) == (3, 6)

        def sampled(**options):
            return server.complete("a", seed=1, max_tokens=40, **options).choices[0].text

        assert sampled() == sampled(temperature=1.5, extra_body={"top_k": 3}) != sampled(temperature=0)
        assert sampled(logprobs=2, presence_penalty=2, top_p=0.9, extra_body={"min_p": 0.1}) != sampled()
        with pytest.raises(openai.BadRequestError, match="tools is not supported"):
            server.chat(tools=[{"type": "function", "function": {"name": "f"}}])
        assert server.metric("compilations_total") == 0
        assert "engine mpk" in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_hanging_up_frees_it(server, stream):
    before = cancelled(server)
    with contextlib.ExitStack() as connections:
        running = connections.enter_context(server.post_unread(**ENDLESS, stream=stream))
        server.wait_for(running=1)
        waiting = connections.enter_context(server.post_unread(**ENDLESS, stream=stream, n=2))
        server.wait_for(running=1, waiting=2)
        with pytest.raises(openai.RateLimitError, match="at most 4 choices") as raised:
            server.complete(":", n=2, stream=stream)
        assert raised.value.response.headers["retry-after"] == "1"
        waiting.close()
        server.wait_for(running=1, waiting=0)
        running.close()
    server.wait_for(running=0, waiting=0, pages_held=0)
    assert cancelled(server) == before + 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "field"), [("/v1/responses", "input"), ("/v1/messages", "messages")])
def test_hanging_up_ends_a_translated_request(server, path, field, stream):
    before = cancelled(server)
    with server.post_unread(path, **{field: HELLO}, stream=stream, chat_template_kwargs={"cue": "&"}):
        server.wait_for(running=1)
    server.wait_for(running=0, pages_held=0)
    assert cancelled(server) == before + 1


def test_a_client_that_does_not_read_stalls_nobody_and_loses_nothing(server):
    with server.complete(**FLOOD, stream=True) as unread:
        assert len(server.complete(":", n=3).choices) == 3  # which wait for the one row
        assert len(server.complete(":", n=4).choices) == 4  # which need every place in the queue
        choices = [chunk.choices[0] for chunk in unread]
    assert "".join(choice.text for choice in choices) == LONG * FLOOD["max_tokens"]
    assert choices[-1].finish_reason == "length"
