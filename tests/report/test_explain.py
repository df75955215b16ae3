import json
import pickle
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from support.plans import MEDIUM, arguments, decode_step, shared_program

import jax_mpk
from jax_mpk import UnsupportedError, explain
from jax_mpk.compiler.target import named_target


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture(scope="module")
def report():
    return explain(decode_step, *arguments(), target="h100")


def test_a_chain_of_products_has_the_figures_that_one_would_count():
    found = explain(
        lambda x, a, b: jnp.tanh(x @ a) @ b,
        shaped(1, 1024),
        shaped(1024, 8192),
        shaped(8192, 8192),
        target="h100",
    )
    products = [stage for stage in found.stage_list if stage.kind == "product"]
    assert [stage.shape for stage in products] == ["1024x8192", "8192x8192"]
    assert found.kernels == 1 and found.hops == found.stages - 1 and not found.slow_paths
    assert found.bytes_read == 2 * (1024 + 1024 * 8192 + 8192 * 8192)
    assert found.floor_us == pytest.approx(found.bytes_read / 3.17e6)
    assert 0 < found.ring_bytes < found.shared_bytes <= 227 * 1024


def test_a_decoder_reads_each_weight_and_cache_once(report):
    held = sum(array.nbytes for array in jax.tree.leaves(arguments()[:2]))
    assert held <= report.bytes_read <= 1.01 * held
    assert sum(stage.kind == "attention" for stage in report.stage_list) == MEDIUM.layers
    assert not report.slow_paths


def test_the_figures_are_integers_that_print_and_serialise(report):
    figures = json.loads(json.dumps(report.to_dict()))
    for name in ("kernels", "stages", "tasks", "events", "hops", "bytes_read"):
        assert type(getattr(report, name)) is int and figures[name] == getattr(report, name) > 0
    assert f"{report.stages} stages, {report.tasks} tasks, {report.events} events" in str(report)
    assert re.search(r"attention .* attention\.py:\d+", str(report)) and "No slow paths" in str(report)


def test_a_wrapped_step_is_explained_as_the_plain_one(report):
    assert explain(jax_mpk.megakernel(decode_step), *arguments(), target="h100") == report


def test_a_step_that_computes_nothing_has_no_kernel(tmp_path):
    found = explain(lambda x: x, shaped(4))
    assert (found.kernels, found.stages, found.hops, found.bytes_read) == (0, 0, 0, 0)
    assert "0 kernels" in str(found)
    found.draw(tmp_path / "empty.svg")
    assert ElementTree.parse(tmp_path / "empty.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("x", "weight", "note"),
    [
        (shaped(1, 513), shaped(513, 1025), "aligned"),
        (shaped(512, 512), shaped(512, 1024), "leave larger batches to XLA"),
    ],
)
def test_a_slow_path_is_named_with_its_line(x, weight, note):
    def project(x, weight):
        return x @ weight

    line = project.__code__.co_firstlineno + 1
    assert re.search(rf"test_explain\.py:{line}: .*{note}", str(explain(project, x, weight, target="h100")))


def test_attention_that_misses_the_pattern_says_so():
    def attend(query, cache, new, position):
        cache = cache.at[position].set(new)
        return jax.nn.relu(cache @ query) @ cache, cache

    found = explain(attend, shaped(64), shaped(4096, 64), shaped(64), shaped(dtype=jnp.int32), target="h100")
    assert any("not attention" in note.text for note in found.slow_paths)


def test_what_cannot_be_planned_is_refused():
    with pytest.raises(UnsupportedError, match=r"`fft`.*test_explain\.py"):
        explain(lambda x: jnp.fft.rfft(x), shaped(64, dtype=jnp.float32))
    with pytest.raises(ValueError, match="Unknown target"):
        explain(jnp.tanh, shaped(4), target="h101")


def test_the_drawings_have_every_stage_and_edge(report, tmp_path):
    edges = sum(len(stage.after) for stage in report.stage_list)
    report.draw(tmp_path / "stages.svg")
    picture = ElementTree.parse(tmp_path / "stages.svg")
    assert len(picture.findall("{*}rect")) == 1 + report.stages and len(picture.findall("{*}line")) == edges
    report.draw(tmp_path / "stages.dot")
    graph = (tmp_path / "stages.dot").read_text()
    assert graph.count("[label=") == report.stages and graph.count(" -> ") == edges
    with pytest.raises(ValueError, match=r"\.svg, \.dot or \.gv"):
        report.draw(tmp_path / "stages.png")


def test_a_file_name_stays_text(oddly_named_step, tmp_path):
    found = explain(oddly_named_step, shaped(1, 512), shaped(512, 512))
    assert "\x1b" not in str(found) and '<b>&"?[0m?.py:1' in str(found)
    found.draw(tmp_path / "stages.svg")
    captions = [element.text for element in ElementTree.parse(tmp_path / "stages.svg").findall("{*}text")]
    assert any(caption.startswith('a\\<b>&"?[0m?.py:1') for caption in captions)
    found.draw(tmp_path / "stages.dot")
    assert r"a\\<b>&amp;\"?[0m?.py:1" in (tmp_path / "stages.dot").read_text()


@pytest.mark.parametrize(
    ("x", "weight", "shape"),
    [
        (shaped(1, 8192), shaped(8192, 2048), "8192x2048"),  # split along k
        (shaped(1, 2048), shaped(2048, 4096, dtype=jnp.int4), "2048x4096"),
        (shaped(4, 1, 512), shaped(4, 512, 256), "4x512x256"),
    ],
)
def test_a_product_has_the_shape_of_its_matrix(x, weight, shape):
    found = explain(lambda x, weight: x @ weight.astype(x.dtype), x, weight, target="h100")
    assert [stage.shape for stage in found.stage_list if stage.kind == "product"] == [shape]


def test_weights_that_are_read_again_count_again_but_not_in_the_floor():
    once, twice = (
        explain(jnp.matmul, shaped(rows, 2048), shaped(2048, 8192), target="a100") for rows in (64, 128)
    )
    assert twice.bytes_read == pytest.approx(2 * once.bytes_read, rel=0.01)
    assert twice.floor_us == pytest.approx(once.floor_us, rel=0.01)
    assert once.floor_us < once.estimate_us < twice.estimate_us


def test_only_a_gpus_plan_has_an_estimate(report):
    assert f"an estimate of {report.estimate_us:,.0f} us" in str(report)
    assert explain(jnp.tanh, shaped(4), target="cpu").estimate_us is None


def test_a_report_shows_the_program_after_each_pass(report):
    titles = re.findall("== After (.*) ==", report.show("ir") + report.show("tasks"))
    assert titles == ["import", "trim", "match", "split", "tile", "materialise", "schedule", "allocate"]
    assert (
        len(re.findall(r"^stage \d+: \w+.*, level", report.show("materialise"), re.MULTILINE))
        == report.stages
    )
    assert report.show("source") == shared_program(named_target("h100")).source
    with pytest.raises(ValueError, match="only ir, tasks"):
        report.show("ptx")


def test_a_pickled_report_keeps_its_figures(report):
    copy = pickle.loads(pickle.dumps(report))
    assert copy == report
    with pytest.raises(ValueError, match="call explain again"):
        copy.show("ir")


def test_listings_keep_a_file_name_as_text(oddly_named_step):
    found = explain(oddly_named_step, shaped(1, 512), shaped(512, 512))
    assert all(
        "\x1b" not in found.show(what) and ".py:1" in found.show(what) for what in ("ir", "tasks", "source")
    )


def test_with_fallback_each_kernel_has_a_plan_and_the_rest_is_listed():
    def step(weight, x):
        x = jnp.fft.irfft(jnp.fft.rfft(x @ weight))
        return jax.lax.while_loop(lambda x: x[0] < 1, lambda x: jnp.tanh(x @ weight), x)

    arrays = shaped(64, 64, dtype="float32"), shaped(64, dtype="float32")
    found, line = explain(step, *arrays, target="h100", fallback=True), step.__code__.co_firstlineno
    assert found.kernels == len(found.kernel_reports) == 2 == found.show("source").count("// Kernel ")
    assert found.bytes_read == sum(kernel.bytes_read for kernel in found.kernel_reports) == 2 * 65 * 64 * 4
    assert re.search(rf"test_explain\.py:{line + 1}: fft\n.*test_explain\.py:{line + 2}: while", str(found))
    assert json.loads(json.dumps(found.to_dict()))["left_to_xla"][0]["text"] == "fft"
    assert explain(jnp.fft.rfft, arrays[1], fallback=True).kernels == 0


def test_fallback_changes_nothing_for_a_step_that_needs_none(report):
    assert explain(decode_step, *arguments(), target="h100", fallback=True) == report


def test_work_in_an_installed_package_is_cited_by_the_users_line():
    dense = eval(compile("lambda x, weight: x @ weight", "/env/site-packages/layers/dense.py", "eval"))

    def step(x, weight):
        return dense(x, weight)

    line, arrays = step.__code__.co_firstlineno + 1, (shaped(1, 512), shaped(512, 512))
    assert f"test_explain.py:{line} via dense.py:1 " in str(explain(step, *arrays))
    assert explain(dense, *arrays).stage_list[0].source == "/env/site-packages/layers/dense.py:1"
