import jax
import numpy as np
import pytest
from texts import HYBRIDS, small_model
from tiny_checkpoints import CONFIG

from jax_mpk import explain
from jax_mpk.bench import ParityError, Workload, measure
from jax_mpk.bench.parity import Reference
from jax_mpk.generation import Sampling
from jax_mpk.generation.runner.traffic import bytes_per_step
from jax_mpk.generation.speculation.trees import ancestors_of, in_words
from jax_mpk.generation.step import Layout, shapes_of
from jax_mpk.models import abstract_model

EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
WIDE = CONFIG | {"hidden_size": 96, "intermediate_size": 128}  # whole groups for int4
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "features"),
    [
        pytest.param("float32", {}, marks=slow),
        ("bfloat16", {}),
        pytest.param("bfloat16", {"tokens": 5, "page_size": 4, "kv_cache_dtype": "int8"}, marks=slow),
        ("bfloat16", {"prefill_tokens": 9, "page_size": 4}),
        ("bfloat16", {"batch": 32, "kv_cache_dtype": "fp8"}),
    ],
)
def test_the_parity_check_tells_right_from_wrong(dtype, features):
    workload = Workload("tiny", abstract_model(CONFIG, dtype), position=30, **{"batch": 2} | features)
    weights, cache, *inputs = workload.random_arguments()
    reference = Reference(jax.tree.structure(workload.model).unflatten(weights), cache, *inputs)
    with jax.default_matmul_precision("highest"):
        written, chosen, _ = jax.jit(workload.step())(weights, cache, *inputs)

    parity = reference.judge(written, chosen)
    assert parity.error <= parity.allowed < 0.05
    for wrong in (
        [written[0], cache[1]],
        jax.tree.map(
            lambda x: x if x.dtype == "int8" else (x.astype("float32") * 1.05).astype(x.dtype), written
        ),
    ):
        with pytest.raises(ParityError, match="keys and values"):
            reference.judge(wrong, chosen)
    with pytest.raises(ParityError, match="Token 200 was chosen"):
        reference.judge(written, chosen.at[1].set(200))


@pytest.mark.parametrize("name", HYBRIDS)
def test_recurrent_layers_of_the_published_size_take_no_slow_path(name):
    workload = Workload(
        name, abstract_model(name, num_hidden_layers=6 if "nano" in name else 4), page_size=64
    )
    report = explain(workload.step(), *workload.abstract_arguments(), target="h100")
    assert (report.kernels, report.slow_paths) == (1, ())


def test_the_parity_check_sees_each_part_of_a_recurrent_state():
    model = small_model("nemotron-3-nano", "bfloat16", **HYBRIDS["nemotron-3-nano"])
    workload = Workload("tiny", model, batch=2, position=30, page_size=16)
    weights, cache, *inputs = arguments = workload.random_arguments()
    assert shapes_of(arguments) == workload.abstract_arguments()
    reference = Reference(jax.tree.structure(model).unflatten(weights), cache, *inputs)
    (pair, state, nothing), chosen, _ = jax.jit(workload.step())(weights, cache, *inputs)

    reference.judge([pair, state, nothing], chosen)
    for part, name in (("inputs", "inputs of convolutions"), ("memory", "recurrent memories")):
        with pytest.raises(ParityError, match=name):
            reference.judge([pair, state._replace(**{part: getattr(cache[1], part)}), nothing], chosen)


@slow
@pytest.mark.parametrize("family", ["qwen3.5-35b-a3b", "lfm2-1.2b"])
def test_a_recurrent_model_is_measured(family):
    workload = Workload("tiny", small_model(family, "bfloat16", **HYBRIDS[family]), batch=2, steps=3)
    for timing in measure(workload, bandwidth=1e9, repeats=1).timings.values():
        assert timing.parity_error <= timing.parity_allowed < 0.05


@pytest.mark.parametrize("engine", ["xla", pytest.param("mpk", marks=slow)])
def test_a_sampled_step_is_measured(engine):
    sampling = Sampling(top_k=3, seed=0)
    workload = Workload("tiny", abstract_model(CONFIG, "float16"), batch=2, sampling=sampling, steps=4)
    result = measure(workload, bandwidth=1e9, engines=[engine], repeats=1)
    timing = result.timings[engine]
    assert result.floor_us == pytest.approx(result.bytes_per_step / 1e3)
    assert timing.gigabytes_per_second == pytest.approx(result.floor_us / timing.step_us)
    assert timing.parity_error <= timing.parity_allowed


@slow
@pytest.mark.parametrize(("batch", "tokens"), [(256, 1), (4, 64)])
def test_256_rows_are_measured(batch, tokens):
    model = abstract_model(CONFIG, "bfloat16")
    workload = Workload("tiny", model, batch, steps=2, tokens=tokens, page_size=64)
    timing = measure(workload, bandwidth=1e9, engines=["mpk"], repeats=1).timings["mpk"]
    assert timing.parity_error <= timing.parity_allowed
    assert timing.tokens_per_second == pytest.approx(256e6 / timing.step_us)


@pytest.mark.parametrize("size", [2, 32, 33, 64])
def test_a_node_sees_its_ancestors_and_what_precedes_the_tree(size):
    parents = [max(0, node - node % 3) for node in range(size - 1)]
    paths, first_slots = [[0]], np.array([0, 37], np.int32)
    for node, parent in enumerate(parents, 1):
        paths.append([*paths[parent], node])
    layout = Layout(np.stack([in_words(ancestors_of(parents))] * 2))
    span = jax.tree.map(np.asarray, jax.jit(Layout.span, static_argnums=2)(layout, first_slots, 200))
    for first, visible, positions in zip(first_slots, span.visible, span.positions, strict=True):
        assert [np.flatnonzero(row).tolist() for row in visible] == [
            [*range(first), *(first + node for node in path)] for path in paths
        ]
        assert positions.tolist() == [first + len(path) - 1 for path in paths]


PACKED = {"hidden_size": 512, "intermediate_size": 528, "vocab_size": 1024, "tie_word_embeddings": True}


@slow
@pytest.mark.parametrize(
    ("changes", "dtype", "quantize", "features"),
    [
        ({}, "float32", "int8", {"tokens": 16}),
        ({"tie_word_embeddings": True}, "bfloat16", "int4", {"page_size": 16, "batch": 8}),
        (
            {},
            "float16",
            "fp8",
            {"kv_cache_dtype": "int8", "sampling": Sampling(top_k=3, seed=0), "tokens": 3},
        ),
        ({}, "bfloat16", None, {"kv_cache_dtype": "fp8", "batch": 40, "page_size": 16}),
        ({}, "float16", None, {"kv_cache_dtype": "fp8", "batch": 4, "tokens": 3}),
        (EXPERTS, "bfloat16", None, {"batch": 3}),
        (EXPERTS, "bfloat16", None, {"batch": 2, "tokens": 8, "page_size": 5}),
        (EXPERTS, "bfloat16", None, {"tokens": 40}),
        (EXPERTS | {"tie_word_embeddings": True}, "float32", "int4", {}),
        (PACKED, "bfloat16", "lossless", {"batch": 2, "tokens": 8}),
        (EXPERTS | PACKED | {"moe_intermediate_size": 256}, "bfloat16", "lossless", {}),
    ],
)
def test_each_feature_is_measured(changes, dtype, quantize, features):
    workload = Workload("tiny", abstract_model(WIDE | changes, dtype, quantize=quantize), steps=3, **features)
    assert shapes_of(workload.random_arguments()) == workload.abstract_arguments()
    for timing in measure(workload, bandwidth=1e9, repeats=1).timings.values():
        assert timing.parity_error <= timing.parity_allowed < 0.05
        assert timing.tokens_per_second == pytest.approx(
            workload.batch * workload.tokens * 1e6 / timing.step_us
        )


@slow
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_random_routing_does_not_depend_on_precision(quantize, monkeypatch):
    changes = {
        "num_hidden_layers": 6,
        "attention_bias": True,
        "mlp_only_layers": [1],
        "tie_word_embeddings": True,
    }
    abstract = abstract_model(WIDE | EXPERTS | changes, quantize=quantize)
    narrow = jax.tree.structure(abstract).unflatten(Workload("tiny", abstract).random_arguments()[0])
    wide = jax.tree.map(lambda x: x.astype("float32") if x.dtype == "bfloat16" else x, narrow)
    top_k, picks = jax.lax.top_k, []
    monkeypatch.setattr(jax.lax, "top_k", lambda *args: picks.append(top_k(*args)[1]) or top_k(*args))

    @jax.jit
    def chosen_by(model):
        picks.clear()
        model(np.arange(200)[None], np.zeros(1, np.int32), model.empty_cache(1, 200))
        return list(picks)

    np.testing.assert_array_equal(chosen_by(narrow), chosen_by(wide))
    assert len(np.unique(chosen_by(narrow))) == 16


def test_bytes_count_the_chosen_experts_and_the_format():
    model, expert = (
        abstract_model(CONFIG | EXPERTS),
        2 * 3 * 48 * 32 * 2,
    )  # layers, matrices, their size, bytes
    more = abstract_model(CONFIG | EXPERTS, num_experts_per_tok=3)
    assert bytes_per_step(more, 1, 0) - bytes_per_step(model, 1, 0) == expert
    plain, *quantised = (
        bytes_per_step(abstract_model("qwen3-8b", quantize=name, num_hidden_layers=1), 1, 0)
        for name in (None, "int8", "int4")
    )
    assert quantised == pytest.approx([plain / 2, plain * (1 / 4 + 1 / 128)], rel=1e-3)


def test_bytes_follow_the_position_and_the_window_and_skip_unread_rows():
    untied, tied = abstract_model(CONFIG), abstract_model(CONFIG, tie_word_embeddings=True)
    windowed = abstract_model(CONFIG, model_type="mistral", sliding_window=10)
    slot = 2 * 2 * 16 * 2  # layers, keys and values, head size, bytes
    assert bytes_per_step(tied, 1, 0) == 2 * sum(leaf.size for leaf in jax.tree.leaves(tied)) + slot
    assert bytes_per_step(untied, 1, 0) == bytes_per_step(tied, 1, 0) + 2 * 48
    assert bytes_per_step(tied, 3, 100) - bytes_per_step(tied, 3, 0) == 300 * slot
    assert bytes_per_step(windowed, 1, 100) == bytes_per_step(untied, 1, 9)
