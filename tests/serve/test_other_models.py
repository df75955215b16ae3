"""A user's own step, and a model with an adapter, are served as any other is."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import uvicorn
from servers import launched
from tiny_adapters import write_adapter
from tiny_checkpoints import write_checkpoint

import jax_mpk
from jax_mpk.serve import create_app

pytestmark = pytest.mark.slow

GREEDY = {"max_tokens": 12, "temperature": 0}


def test_a_step_of_ones_own_chats_and_follows_a_grammar(tmp_path):
    loaded = jax_mpk.load(write_checkpoint(tmp_path))

    def step(model, cache, tokens, positions):
        return model(tokens, positions[:, 0], cache)

    own = jax_mpk.StepModel(step, loaded, loaded.empty_cache(1, 64), context=64, tokenizer=loaded.tokenizer)
    application = create_app(jax_mpk.Engine(own, max_batch=2, batch_sizes=[]), "mine")
    host = uvicorn.Server(uvicorn.Config(application, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as bound, ThreadPoolExecutor(1) as thread:
        running = thread.submit(host.run, [bound])
        try:
            url = f"http://127.0.0.1:{bound.getsockname()[1]}/v1/chat/completions"
            for options in ({}, {"structured_outputs": {"regex": "[a-z]{5}"}}):
                body = {"messages": [{"role": "user", "content": "Hi"}], "n": 3, **GREEDY, **options}
                choices = httpx.post(url, json=body, trust_env=False, timeout=300).json()["choices"]
                expected = jax_mpk.generate(loaded, "Hi", engine="xla", **GREEDY, **options).text
                assert [choice["message"]["content"] for choice in choices] == [expected] * 3
        finally:
            host.should_exit = True
            running.result()


def test_the_command_applies_an_adapter(tmp_path):
    base, adapter = write_checkpoint(tmp_path / "base"), write_adapter(tmp_path / "adapter")
    with launched(base, f"--adapter {adapter} --engine xla --max-batch 1") as server:
        server.wait_until_healthy()
        text = server.complete("Once", **GREEDY).choices[0].text
    plain, adapted = (
        jax_mpk.generate(jax_mpk.load(base, adapter=one), "Once", raw=True, engine="xla", **GREEDY).text
        for one in (None, adapter)
    )
    assert text == adapted != plain
