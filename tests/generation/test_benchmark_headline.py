"""The command behind the README's first table."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks import headline, lossless
from benchmarks.decoder import SHAPES, Sizes
from jax_mpk.bench import ParityError

TINY = Sizes(layers=1, width=32, heads=2, kv_heads=1, head_size=16, mlp_width=16, vocabulary=600, experts=4)


@pytest.fixture
def tiny_shapes(monkeypatch):
    for shape in headline.NAMES:
        monkeypatch.setitem(SHAPES, shape, TINY)


def assert_is_a_row(line, start):
    *given, ours, xla, speedup, _ = line.strip("| ").split(" | ")
    ours, xla = (float(cell.replace(",", "")) for cell in (ours, xla))
    assert given == start
    assert (xla - 0.5) / (ours + 0.5) - 0.01 < float(speedup[:-1]) < (xla + 0.5) / (ours - 0.5) + 0.01


def test_a_row_is_checked_and_timed(tiny_shapes):
    with jax.default_prng_impl("rbg"):  # which compiles quickly
        line = headline.measure(headline.parse_row("qwen3-30b-a3b:2:9"))
    assert_is_a_row(line, ["Qwen3-30B-A3B", "2", "9"])


@pytest.mark.slow
def test_the_command_prints_the_chosen_rows(tiny_shapes, capsys, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    headline.main(["llama-3.2-1b", "qwen3-8b:3:1000"])
    *header, first, second = capsys.readouterr().out.strip().splitlines()
    assert header == headline.HEADER.splitlines()
    assert_is_a_row(first, ["Llama-3.2-1B", "1", "128"])
    assert_is_a_row(second, ["Qwen3-8B", "3", "1,000"])


@pytest.mark.slow
def test_packed_weights_are_checked_timed_and_counted(monkeypatch):
    monkeypatch.setitem(SHAPES, "llama-3.2-1b", TINY.replace(width=256, vocabulary=4096))
    line = lossless.measure(headline.parse_row("llama-3.2-1b:2"))
    bits, escapes = map(float, re.search(r"\| ([\d.]+) bits, (\d+) escapes", line).groups())
    assert line.startswith("| Llama-3.2-1B | 2 |") and 12 < bits < 12.3 and 50 < escapes < 300


@pytest.mark.slow
def test_a_wrong_step_is_refused(tiny_shapes):
    model = headline.parse_row("llama-3.2-1b").model
    args = *model.random_arrays(), jnp.zeros(1, jnp.int32), jnp.int32(128)

    def writes_nothing(weights, cache, *start):
        return cache, *model.step(weights, cache, *start)[1:]

    def chooses_the_worst(*args):
        cache, logits = model.forward(*args)
        return cache, logits.argmin(-1), args[-1]

    headline.check_step(model, model.step, *args)
    for step in (writes_nothing, chooses_the_worst):
        with pytest.raises(ParityError):
            headline.check_step(model, step, *args)


def test_the_first_table_has_the_rows_and_the_weights_of_the_docs():
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    lines = page.partition(headline.HEADER)[2].split("\n\n")[0].strip().splitlines()
    for line, text in zip(lines, headline.TABLES[0], strict=True):
        row, (name, batch, position, ours, _, _, rate) = headline.parse_row(text), re.findall(r"[^| ]+", line)
        assert (name, int(batch), position) == (row.name, row.model.sizes.batch, f"{row.position:,}")
        assert row.model.weight_bytes() / int(ours.replace(",", "")) / 1e6 == pytest.approx(
            float(rate), abs=0.01
        )


@pytest.mark.parametrize("row", ["gpt2", "qwen3-8b:0", "qwen3-8b:1:-5", "qwen3-8b:1:2:3"])
def test_a_bad_row_is_refused_before_any_runs(row, capsys):
    with pytest.raises(SystemExit):
        headline.main(["qwen3-8b", row])
    assert repr(row) in capsys.readouterr().err
