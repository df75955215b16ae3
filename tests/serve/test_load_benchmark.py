import json

import pytest
from tiny_checkpoints import write_checkpoint

from benchmarks import serving
from benchmarks.serving_host import synthetic_tokenizer


def test_every_token_of_the_synthetic_tokenizer_has_text():
    tokenizer = synthetic_tokenizer(20_000)
    assert [bool(tokenizer.token_bytes(token)) for token in range(20_001)] == [True] * 20_000 + [False]
    tokens = tokenizer.encode_chat([{"role": "user", "content": " the way of it"}])
    assert (len(tokens), tokenizer.decode(tokens)) == (4 + 3, " the way of it")


def test_more_clients_than_rows_are_refused_before_a_server_starts(capsys):
    with pytest.raises(SystemExit):
        serving.main(["--clients", "64", "65"])
    assert "--clients must be from 1 to 64" in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_times_and_soaks_a_server(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sizes = "--dtype float32 --clients 2 --batch-sizes 2 --prompt-words 10 --max-tokens 24 --rounds 1"
    serving.main(["--model", str(write_checkpoint(tmp_path)), *f"{sizes} --soak 100 --soak-words 40".split()])
    _, greedy, timed, *_, soaked, ended = map(json.loads, capsys.readouterr().out.splitlines())
    assert (greedy["sampling"], timed["sampling"]) == ("greedy", "sampled")
    assert timed["clients"] == 2 and timed["ratio"] == pytest.approx(
        timed["token_us"] / timed["step_us"], 0.02
    )
    assert (soaked["requests"], soaked["pages_held"], soaked["compilations"]) == (100, 0, 0)
    assert soaked["hung_up"] > 0 and ended == {"server_exit_status": 0}
