import json

import pytest
from servers import launched
from tiny_checkpoints import write_checkpoint, write_json

import jax_mpk
from jax_mpk.models.loading.sampling_defaults import SamplingDefaults
from jax_mpk.serve.defaults import defaults_for, sampling_of
from jax_mpk.serve.protocols import TextBody

GREEDY = SamplingDefaults(False, 0.6, None, 0.9, None, 1.1)
SAMPLED = SamplingDefaults(True, 0.6, 20, 0.9, 0.05, 1.1)


@pytest.mark.parametrize(
    ("defaults", "fields", "expected"),
    [
        (SamplingDefaults(), {}, (0, None, 1, 0, 1)),
        (SamplingDefaults(), {"top_p": 1, "top_k": -1, "min_p": 0}, (0, None, 1, 0, 1)),
        (SamplingDefaults(), {"top_k": 5}, (1, 5, 1, 0, 1)),
        (SamplingDefaults(True), {}, (1, None, 1, 0, 1)),
        (GREEDY, {}, (0, None, 0.9, 0, 1.1)),
        (GREEDY, {"temperature": 2}, (2, None, 0.9, 0, 1.1)),
        (GREEDY, {"top_p": 0.5}, (0.6, None, 0.5, 0, 1.1)),
        (SAMPLED, {"temperature": None}, (0.6, 20, 0.9, 0.05, 1.1)),
        (SAMPLED, {"temperature": 0}, (0, 20, 0.9, 0.05, 1.1)),
        (SAMPLED, {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}, (0.6, None, 1, 0, 1)),
    ],
)
def test_a_request_is_laid_over_the_checkpoints_defaults(defaults, fields, expected):
    found = sampling_of(TextBody.parse(json.dumps({"prompt": "a"} | fields).encode()), defaults)
    assert (found.temperature, found.top_k, found.top_p, found.min_p, found.repetition_penalty) == expected


def test_defaults_that_cannot_be_followed_are_logged(tmp_path, caplog):
    write_json(write_checkpoint(tmp_path) / "generation_config.json", {"repetition_penalty": 2, "top_k": "x"})
    model = jax_mpk.load(tmp_path)
    assert defaults_for(jax_mpk.Engine(model)).repetition_penalty == 2
    assert [message.partition(": ")[2] for message in caplog.messages] == ['top_k="x".']


@pytest.mark.slow
def test_the_server_writes_no_forbidden_token(tmp_path):
    bans = {"suppress_tokens": list(range(32, 259)), "no_repeat_ngram_size": 1}  # which leaves "!" to "@"
    write_json(write_checkpoint(tmp_path) / "generation_config.json", bans)
    with launched(tmp_path, "--max-batch 1 --engine xla") as server:
        server.wait_until_healthy()
        for options in ({"temperature": 0}, {"temperature": 2, "logprobs": 1}):
            text = server.complete("a", max_tokens=32, **options).choices[0].text
            assert sorted(map(ord, text)) == list(range(ord("!"), ord("@") + 1))
