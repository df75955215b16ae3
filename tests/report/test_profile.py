import json
from collections import defaultdict
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.plans import arguments, bits, card, decode_step, shared_program

import jax_mpk


@pytest.fixture(scope="module")
def recording():
    args = jax.device_put(arguments())
    found = jax_mpk.profile(decode_step, *args, target=card())
    assert bits(args) == bits(arguments())
    return found


@pytest.fixture
def events(recording, tmp_path):
    recording.write_trace(tmp_path / "step.json")
    return [e for e in json.loads((tmp_path / "step.json").read_text())["traceEvents"] if e["ph"] == "X"]


def test_the_trace_has_every_stage_and_one_thing_at_a_time_on_a_track(recording, events):
    assert {event["args"]["stage"] for event in events} == set(range(recording.report.stages))
    has_loaders = jax.default_backend() == "gpu"
    assert {event["cat"] for event in events} == {"wait", "compute", *(["load"] * has_loaders)}
    free_at = defaultdict(float)
    for event in events:
        assert event["dur"] >= 0 and event["ts"] >= free_at[event["tid"]] - 0.01, event
        free_at[event["tid"]] = event["ts"] + event["dur"]


def test_the_trace_agrees_with_explains_hops(recording, events):
    """A hand-off counts only if the clocks bear it out: the reader ends after the writer starts."""
    report = jax_mpk.explain(decode_step, *arguments(), target=card())
    stages = defaultdict(list)
    for event in events:
        if event["cat"] == "compute":
            stages[event["args"]["stage"]].append(event)
    hops = {}
    for number, own in sorted(stages.items()):
        end, details = max(event["ts"] + event["dur"] for event in own), own[0]["args"]
        writers = [at for at in details["after"] if min(event["ts"] for event in stages[at]) <= end]
        hops[number] = max((hops[at] + 1 for at in writers), default=0) + details["merges"]
    assert max(hops.values()) == recording.hops == report.hops


def test_the_table_accounts_for_the_whole_step(recording):
    lines = str(recording).splitlines()
    end = lines[2].index(" us ") + len(" us")
    rows = lines[3 : lines.index("", 3)]
    assert any(row.startswith("attention") for row in rows) and "nan" not in str(recording)
    total = sum(float(row[:end].split()[-1]) for row in rows)
    assert total == pytest.approx(recording.total_us, abs=0.1 * len(rows))


def test_the_timeline_draws_every_span(recording, events, tmp_path):
    recording.draw(tmp_path / "step.svg")
    paths = ElementTree.parse(tmp_path / "step.svg").findall("{*}path")
    assert sum(path.get("d").count("M") for path in paths) == len(events)


def test_a_step_that_is_not_profiled_has_no_buffer_for_clocks():
    plain, profiled = shared_program(), shared_program(profile=True)
    assert "kProfileBuffer = -1;" in plain.source and len(plain.results) == len(profiled.results) - 1


def test_a_file_name_stays_text(oddly_named_step, tmp_path):
    found = jax_mpk.profile(oddly_named_step, jnp.ones((1, 512)), jnp.ones((512, 512)))
    assert "\x1b" not in str(found)
    found.draw(tmp_path / "step.svg")
    titles = [element.text for element in ElementTree.parse(tmp_path / "step.svg").findall(".//{*}title")]
    assert any('<b>&"?[0m?.py:1' in title for title in titles)


def test_what_cannot_be_run_is_refused():
    with pytest.raises(TypeError, match="real arrays"):
        jax_mpk.profile(jnp.tanh, jax.ShapeDtypeStruct((4,), np.float32))
    with pytest.raises(ValueError, match="computes nothing"):
        jax_mpk.profile(lambda x: x, jnp.ones(4))
