import argparse
import json
import socket

import pytest
from servers import KEY
from tiny_checkpoints import write_checkpoint

from benchmarks import serving, serving_load, serving_routes, serving_soak
from benchmarks.serving_client import ServerError, Stream
from benchmarks.serving_host import synthetic_tokenizer


def test_every_token_of_the_synthetic_tokenizer_has_text():
    tokenizer = synthetic_tokenizer(20_000)
    assert [bool(tokenizer.token_bytes(token)) for token in range(20_001)] == [True] * 20_000 + [False]
    tokens = tokenizer.encode_chat([{"role": "user", "content": " the way of it"}])
    assert (len(tokens), tokenizer.decode(tokens)) == (4 + 3, " the way of it")


def test_more_clients_than_rows_are_refused_before_a_server_starts(capsys):
    with pytest.raises(SystemExit):
        serving.main(["--clients", "256", "257"])
    assert "--clients must be from 1 to 256" in capsys.readouterr().err


def test_the_host_is_timed_on_each_route(tmp_path, capsys):
    folder = write_checkpoint(tmp_path, max_position_embeddings=2048)
    serving_routes.main(f"--model {folder} --turns 2 --tools 1 --strict --tokens 8 --rounds 1".split())
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    routes = ["chat/completions", "completions", "responses", "messages"]
    assert [(row.pop("route"), list(row)) for row in rows] == [
        (f"/v1/{route}", ["request_us", "token_us"]) for route in routes
    ]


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


def run_loads(server, words):
    on_script = ["--extra-body", '{"top_k": 1}']  # a sampled text could stray to the token that gives NaN
    serving_load.main([str(server.url), "--key-variable", "KEY", *on_script, "--token-ids", *words.split()])


def test_any_server_is_timed_by_its_url(server, capsys, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    endless = ord("&") - ord("!")  # the byte tokens begin at "!"
    run_loads(
        server, f"{endless} {endless + 1} 2:10:12 1:4:1:logprobs:prefix=20:requests=2 --spread 0 --json"
    )
    plain, prefixed = map(json.loads, capsys.readouterr().out.splitlines())
    counts = ("requests", "prompt_tokens", "tokens", "ended_early")
    assert [[row[name] for name in counts] for row in (plain, prefixed)] == [[6, 60, 72, 0], [2, 48, 2, 0]]
    assert plain["ttft_ms"] > 0 and plain["tokens_per_s"] > 0 and prefixed["tpot_ms"] is None

    greeting = ord(":") - ord("!")  # whose answer ends after six tokens
    run_loads(server, f"{greeting} {greeting + 1} 1:4:20")
    head, _, row = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    assert (head[-1], row[0], row[-1]) == ("Ended early", "1:4:20", "3")

    with pytest.raises(SystemExit, match=r"answered 400 to /v1/completions.*900"):
        run_loads(server, "900 901 2:4:4")
    with pytest.raises(SystemExit, match="answered 401"):
        serving_load.main([str(server.url), "1:4:4"])


def test_a_running_server_is_soaked_by_its_url(server, capsys, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    sizes = "--requests 20 --clients 1 --words 8 --tokens 4 --max-growth-mb inf"
    serving_soak.main([f"{server.url}", "--key-variable", "KEY", *sizes.split()])
    *_, ended, grown = map(json.loads, capsys.readouterr().out.splitlines())
    assert (ended["requests"], ended["pages_held"]) == (20, 0) and ended["host_mb"] > 0
    assert grown.keys() == {"host_growth_mb", "device_growth_mb"}
    with pytest.raises(SystemExit, match="answered 401"):
        serving_soak.main([str(server.url), *sizes.split()])


def test_a_soak_fails_on_growth_in_its_second_half_or_on_held_pages():
    def reports(*megabytes, pages_held=0):
        rest = {"device_mb": None, "pages_held": pages_held}
        return [{"requests": 100 * at, "host_mb": own} | rest for at, own in enumerate(megabytes)]

    serving_soak.require_flat(reports(100, 180, 200, 201, 202), 5)
    with pytest.raises(SystemExit, match="host_growth_mb is 20"):
        serving_soak.require_flat(reports(100, 110, 120, 130, 140), 5)
    with pytest.raises(SystemExit, match="3 pages"):
        serving_soak.require_flat(reports(100, 100, pages_held=3), 5)


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        with pytest.raises(SystemExit, match=f"{url} failed: ConnectionRefusedError"):
            serving_load.main([url, "1:4:4"])
        with pytest.raises(SystemExit, match=f"{url} failed: ConnectError"):
            serving_soak.main([url])


def test_a_stream_is_timed_by_its_events_with_tokens():
    def event(**fields):
        return f"data: {json.dumps(fields)}\n\n".encode()

    role, word = (
        event(choices=[{"delta": own}]) for own in ({"role": "assistant", "content": ""}, {"content": "a"})
    )
    usage = event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 5})
    pieces = [(11, role + word[:9]), (13, word[9:]), (14, word * 2), (19, word), (21, word), (30, usage)]
    assert Stream(10, pieces).timing() == (3, 2, 5, 7, 5)
    with pytest.raises(ServerError, match="no usage"):
        Stream(10, pieces[:-1]).timing()
    with pytest.raises(ServerError, match="out of memory"):
        Stream(10, [*pieces, (31, event(error="out of memory"))]).timing()


def test_every_server_gets_the_same_requests_which_share_only_the_prefix():
    options = argparse.Namespace(seed=0, token_ids=[200, 30_000], spread=0.5, model="m", extra_body={"n": 1})
    load = serving_load.Load.parse("8:100:40:prefix=30:logprobs")
    bodies = load.bodies(options)
    assert bodies == load.bodies(options) and (bodies[0]["logprobs"], bodies[0]["n"]) == (0, 1)
    assert [len({tuple(body["prompt"][:length]) for body in bodies}) for length in (30, 32)] == [1, 24]
    assert all(80 <= len(body["prompt"]) <= 180 and 20 <= body["max_tokens"] <= 60 for body in bodies)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("http://127.0.0.1:1 8:100", "CLIENTS:PROMPT:ANSWER"),
        ("http://127.0.0.1:1 0:100:10", "each 1 or more"),
        ("http://127.0.0.1:1 8:100:10:logprob", "has 'logprob'"),
        ("http://127.0.0.1:1 8:100:10:logprobs:sampled", "has 'sampled'"),
        ("http://127.0.0.1:1 8:100:10:requests=4", "fewer requests than clients"),
        ("http://127.0.0.1:1 8:100:10 --extra-body [1]", "not a JSON object"),
        ("127.0.0.1:1 8:100:10", "the URL must be like"),
    ],
)
def test_a_malformed_load_is_refused_before_any_request(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        serving_load.main(words.split())
    assert cause in capsys.readouterr().err
