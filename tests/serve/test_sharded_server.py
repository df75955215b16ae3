"""The command makes its own CPU devices, and serves a model that is split among them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import launched
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint

from jax_mpk import generate, load

SIZES = {"intermediate_size": 96}


@pytest.mark.slow
def test_clients_at_once_get_the_text_of_one_device(tmp_path):
    write_checkpoint(tmp_path, random_tensors(CONFIG | SIZES), **SIZES)
    prompts = ["Once upon a time. " * 3 + ending for ending in ("A", "Bee", "Sea, and more")]
    flags = "--devices 3 --engine xla --max-batch 2 --batch-size 2 --context 96 --prefill-chunk 32"
    with launched(tmp_path, flags) as server, ThreadPoolExecutor(3) as threads:
        server.wait_until_healthy()
        replies = list(threads.map(lambda text: server.complete(text, max_tokens=20, temperature=0), prompts))
        assert "on 3 devices" in server.log
    expected = generate(load(tmp_path), prompts, max_tokens=20, raw=True, engine="xla")
    assert [reply.choices[0].text for reply in replies] == [completion.text for completion in expected]
