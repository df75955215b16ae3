"""Starting and stopping, as a command and as an application."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import jax
import pytest
import uvicorn
from servers import ENDLESS, FLOOD, HELLO, ORIGIN, eventually, launched
from typer.testing import CliRunner

import jax_mpk
from jax_mpk.cli import app
from jax_mpk.generation.runner.runner import Runner
from jax_mpk.serve import Limits, create_app

SMALL = "--engine xla --max-batch 1 --prefill-chunk 32"


def failure(*arguments, **environment):
    result = CliRunner().invoke(app, ["serve", "-m", "./absent", *map(str, arguments)], env=environment)
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1 and line.startswith("error: ")
    return line


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex((server.url.host, server.url.port)) != 0


def test_it_is_healthy_only_once_warm_and_sigterm_finishes_what_is_running(conversing):
    with launched(conversing, SMALL) as server, ThreadPoolExecutor(1) as thread:
        early = server.http.get("/health")
        assert (early.status_code, early.json()["error"]["code"]) == (503, "not_ready")
        assert server.http.post("/v1/messages").json()["error"]["type"] == "overloaded_error"
        server.wait_until_healthy()
        assert (
            "access-control-allow-origin"
            not in server.http.get("/health", headers={"Origin": ORIGIN}).headers
        )
        blocking = server.post_unread(**ENDLESS)
        server.wait_for(running=1)
        with blocking, server.post_unread(**FLOOD, stream=True):  # which must not keep the process alive
            stream = server.complete("&", max_tokens=50, stream=True)
            whole = thread.submit(server.chat)
            server.wait_for(waiting=3)
            server.process.terminate()
            eventually(lambda: refuses_connections(server))
            server.process.terminate()
            blocking.close()
            assert "".join(chunk.choices[0].text for chunk in stream) == "&" * 50
            assert whole.result().choices[0].message.content == "Hello, world é"
            assert server.process.wait() == 0
        assert server.log.index("Loaded ") < server.log.index("Compiled 2 of ") < server.log.index("Ready")
        assert "queue 128, context 16,384 tokens, prompt 16,383 tokens, body 4,194,304 bytes" in server.log


@pytest.mark.slow
def test_a_second_ctrl_c_ends_what_is_running(conversing):
    with launched(conversing, SMALL) as server:
        server.wait_until_healthy()
        with server.post_unread(**ENDLESS, n=100):
            server.wait_for(running=1)
            server.process.send_signal(signal.SIGINT)
            eventually(lambda: "Ctrl-C ends them now" in server.log)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait() == 130


def test_a_port_in_use_is_named_before_the_model_is_sought():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} of 127.0.0.1 (Address already in use)" in failure("--port", port)
    assert "./absent does not exist" in failure("--port", 0)


def test_a_bad_origin_or_format_of_calls_is_named_before_the_model_is_sought():
    assert "with no path" in failure("--port", 0, "--allow-origin", "http://localhost:3000/")
    assert "one of hermes" in failure("--port", 0, "--tool-call-format", "morse")


def test_an_empty_key_does_not_open_the_server():
    assert "JAX_MPK_API_KEY must be" in failure("--port", 0, JAX_MPK_API_KEY="")


def test_without_the_extra_one_sentence_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    monkeypatch.delitem(sys.modules, "jax_mpk.serve")
    assert 'pip install ".[serve]"' in failure("--port", 0)


@pytest.mark.parametrize(
    "limit", [{"max_queue": -1}, {"max_body_bytes": 0}, {"max_prompt_tokens": 1.5}, {"client_timeout": 0}]
)
def test_a_bad_limit_is_named(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        Limits(**limit)


def test_the_application_runs_its_engine_under_any_asgi_server(conversing, monkeypatch):
    engine = jax_mpk.Engine(jax_mpk.load(conversing), engine="xla", max_batch=1, context=16)
    application = create_app(engine, "mine/own", chat_template_kwargs={"cue": "$"})
    host = uvicorn.Server(uvicorn.Config(application, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as bound, ThreadPoolExecutor(1) as thread:
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        running = thread.submit(host.run, [bound])
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=300) as http:
                reply = http.post(
                    "/v1/chat/completions", json={"model": "mine/own", "messages": HELLO}
                ).json()
                assert reply["choices"][0]["message"]["content"] == "Six"
                assert http.get("/v1/models/mine/own").json()["max_model_len"] == 16
                assert "jax_mpk_compilations_total 0.0" in http.get("/metrics").text
                jax.jit(lambda x: x + 1).lower(1.0).compile()
                assert "jax_mpk_compilations_total 1.0" in http.get("/metrics").text

                def ask_and_check_health():
                    answered = http.post("/v1/chat/completions", json={"messages": HELLO})
                    return answered.status_code, http.get("/health").status_code

                with monkeypatch.context() as patch:  # a device that fails for good
                    patch.setattr(Runner, "_decode", lambda *_: 1 / 0)
                    assert [ask_and_check_health() for _ in range(3)] == [(500, 200), (500, 200), (500, 503)]
                assert ask_and_check_health() == (200, 200)
        finally:
            host.should_exit = True
        running.result()
