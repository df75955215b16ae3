"""The scripts behind the figures in the docs."""

import json

import pytest
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint

from benchmarks import constrained, logits, many_rows, perplexity, speculation, whole_request

pytestmark = pytest.mark.slow


def test_a_model_that_knows_nothing_has_its_vocabulary_for_perplexity(tmp_path, capsys):
    sizes = {"hidden_size": 96, "intermediate_size": 64}
    tensors = random_tensors(CONFIG | sizes)
    tensors["lm_head.weight"][:] = 0
    perplexity.main(["--model", str(write_checkpoint(tmp_path, tensors, **sizes)), "--length", "16"])
    assert capsys.readouterr().out.count("perplexity 259.00") == 4


def test_each_kv_cache_dtype_has_a_perplexity_of_its_own(tmp_path, capsys):
    perplexity.main(["--model", str(write_checkpoint(tmp_path)), "--length", "16", "--kv-cache"])
    found = {row[0]: float(row[-2]) for row in map(str.split, capsys.readouterr().out.splitlines())}
    assert found["fp8"] != found["auto"] != found["int8"]
    assert found == pytest.approx(dict.fromkeys(found, found["auto"]), rel=0.02)


def test_a_model_accepts_all_that_it_drafts_itself(tmp_path, capsys):
    folder = str(write_checkpoint(tmp_path, max_position_embeddings=1024))
    options = "--dtype float32 --tree-sizes 4 --max-tokens 12 --repeats 1"
    speculation.main(["--model", folder, "--draft", folder, *options.split()])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    found = [(row["prompt"], row["always_tokens_per_step"], row["same_text"]) for row in rows]
    assert found == [("prose", 3, True), ("copy", 3, True)]
    assert all(row["repeatable"] and row["guess_cost"] > 1 for row in rows)


def test_bound_tokens_are_timed_beside_plain_ones(tmp_path, capsys):
    options = "--dtype float32 --engine xla --batches 2:1 --max-tokens 12 --repeats 1"
    constrained.main(["--model", str(write_checkpoint(tmp_path)), *options.split()])
    row = json.loads(capsys.readouterr().out)
    assert row["ratio"] == pytest.approx(row["bound_ms"] / row["plain_ms"], rel=0.05)


def test_a_requests_parts_add_up(capsys):
    whole_request.main(["smollm2-135m", "40", "--layers", "1", "--tokens", "9", "--repeats", "1"])
    row = json.loads(capsys.readouterr().out)
    assert row["request_ms"] == pytest.approx(
        row["prefill_ms"] + 9e-3 * row["step_us"] + row["rest_ms"], abs=0.2
    )


def test_work_on_logits_is_checked_and_timed(capsys, monkeypatch):
    options = ["--vocabulary", "1000", "--steps", "2", "penalty_set", "top_k_5"]
    logits.main(options)
    assert [json.loads(line)["case"] for line in capsys.readouterr().out.splitlines()] == options[-2:]
    monkeypatch.setattr(logits.jax_mpk, "megakernel", lambda step, **_: lambda *args: [step(*args)[0] + 1])
    with pytest.raises(SystemExit, match="penalty_set differs"):
        logits.main(options)


@pytest.mark.parametrize("case", ["int8:2x3", "bf16:3x1+1x5", "--mlp-only int8:1x9"])
def test_many_rows_are_checked_and_timed(capsys, case):
    many_rows.main(["--shape", "smollm2-135m", "--layers", "1", "--position", "70", *case.split()])
    line = json.loads(capsys.readouterr().out)
    assert line["agrees"] and line["mpk_us"] > 0
    assert line["bytes_needed"] == pytest.approx(line["bytes_read"], rel=0.3)


def test_a_case_of_many_rows_is_planned_with_its_own_tuning(capsys):
    many_rows.main(["--plan-only", "h100", "--layers", "1", "bf16:1x16:tiled_from_rows=0", "bf16:1x16"])
    plain, tiled = map(json.loads, capsys.readouterr().out.splitlines())
    assert tiled["bytes_read"] < plain["bytes_read"]
    with pytest.raises(SystemExit):
        many_rows.main(["bf16:1x16:tiled=1"])
    assert "Tuning has no tiled" in capsys.readouterr().err
