"""Drafts load in each layout, store under any span, and are refused by name where they do not fit."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.drafting import (
    CAPACITY,
    PAGE_SIZE,
    PAGES,
    TEXT,
    block_rounds,
    chain_rounds,
    features_of,
    layer_outputs,
    span_at,
)
from support.tiers import slow
from tiny_drafts import (
    LAYERS,
    LAYOUTS,
    TAPS,
    TARGET,
    VOCABULARY,
    WIDTH,
    WINDOWS,
    draft_tensors,
    write_draft,
    write_qwen35,
    write_target,
)

from jax_mpk.models import (
    AutoregressiveDraft,
    BlockDraft,
    CheckpointError,
    Span,
    abstract_model,
    load,
    load_mtp,
    with_random_weights,
)
from jax_mpk.models.drafts import serving
from jax_mpk.models.layers import Linear
from jax_mpk.models.layers.prefill_attention import Chunk
from jax_mpk.models.parallel import BY_HEAD, WHOLE, Devices, weight_specs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def target(folder):
    return load(folder)


@pytest.fixture
def pair(target, tmp_path):
    """A draft of some layout, with its target."""

    def make(layout, **changes):
        if layout == "mtp":
            model = load(write_qwen35(tmp_path))
            return load_mtp(model), model
        return load(write_draft(tmp_path / layout, layout, **changes)).for_target(target), target

    return make


def test_taps_are_the_layers_outputs(target):
    outputs = layer_outputs(target)
    logits, _ = jax.jit(type(target).__call__)(target, TEXT, np.int32([0]), target.empty_cache(1, 24))
    assert list(outputs) == list(range(6))
    np.testing.assert_allclose(target.logits(outputs[5]), logits, atol=1e-5)


def test_a_family_whose_layers_pass_on_more_taps_the_residual_stream():
    model = abstract_model(
        LAYERS
        | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 259}
    )
    assert [x.shape for x in jax.eval_shape(layer_outputs, model).values()] == [(*TEXT.shape, WIDTH)] * 2


@pytest.mark.parametrize(
    ("layout", "depth"),
    [
        ("z-lab-dflash", 3),
        ("specforge-dspark", 4),
        ("deepspec-dflash", 4),
        ("deepspec-dspark", 4),
        ("speculators-dflash", 3),
        ("speculators-dspark", 4),
        ("speculators-eagle3", None),
    ],
)
def test_each_layout_names_the_same_taps(tmp_path, layout, depth):
    draft = load(write_draft(tmp_path, layout))
    assert isinstance(draft, BlockDraft if depth else AutoregressiveDraft)
    assert (draft.taps, getattr(draft, "depth", None), draft.vocabulary) == (TAPS, depth, VOCABULARY)


@pytest.mark.parametrize(
    ("layout", "twin", "changes"),
    [
        ("deepspec-dspark", "speculators-dspark", {"draft_vocab_size": VOCABULARY}),
        ("specforge-dspark", "speculators-dspark", {"draft_vocab_size": VOCABULARY}),
        (
            "deepspec-dflash",
            "speculators-dflash",
            {"draft_vocab_size": VOCABULARY, "sample_from_anchor": True},
        ),
        ("specforge-eagle3", "speculators-eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 3, 3]}),
    ],
)
def test_a_layout_gives_what_its_twin_from_speculators_does(target, tmp_path, layout, twin, changes):
    """The twins are checked against their makers' code."""
    tensors, rounds = (
        draft_tensors(layout, LAYOUTS[layout]),
        chain_rounds if "eagle" in twin else block_rounds,
    )
    renamed = {key.replace("midlayer", "layers.0"): value for key, value in tensors.items()}
    folders = write_draft(tmp_path / "a", layout), write_draft(tmp_path / "b", twin, renamed, **changes)
    ours, theirs = (load(folder).for_target(target) for folder in folders)
    assert jax.tree.all(jax.tree.map(np.array_equal, jax.tree.leaves(ours), jax.tree.leaves(theirs)))
    programs = (str(jax.make_jaxpr(rounds)(draft, target)) for draft in (ours, theirs))
    assert next(programs) == next(programs)


@pytest.mark.parametrize("layout", ["z-lab-dflash", slow("specforge-eagle3"), "mtp"])
def test_every_kind_of_span_stores_the_same(pair, layout):
    """Five tokens from slot 6, among padding that must store nothing."""
    (draft, target), order = pair(layout), np.int32([0, 1, 2, 3, 4, 9, 9, 9])

    @jax.jit
    def stored(draft, target):
        features, following = features_of(draft, target)[:, order], TEXT[:, order]
        ragged = Span.ragged(jnp.int32(order == 9), 6 + order, CAPACITY, PAGES)
        packed = Span.packed(
            jnp.int32([6]), Chunk(8, jnp.int32([0]), jnp.int32([5]), "one block"), CAPACITY, jnp.array(PAGES)
        )
        cache = draft.empty_cache(4, PAGE_SIZE)
        caches = [
            draft.store(target, features[:, :5], following[:, :5], span_at(6, 5), cache),
            draft.store(target, features.swapaxes(0, 1), following.T, ragged, cache),
            draft.store(target, features, following, packed, cache),
        ]
        if isinstance(draft, AutoregressiveDraft):
            caches.append(draft(target, features.swapaxes(0, 1), following.T, ragged, cache)[2])
        return caches

    causal, *others = np.array(stored(draft, target))
    assert causal.any((0, 1, 3, 5)).sum() == 5
    for other in others:
        np.testing.assert_allclose(other, causal, atol=1e-5)


def test_a_block_sees_its_context_and_itself_and_nothing_later(pair):
    draft, target = pair("z-lab-dflash")
    run = jax.jit(lambda cache: draft(target, jnp.int32([7]), jnp.int32([5]), cache))

    def hidden_with_noise(slots):
        cache = np.zeros((2, 2, 1, 2, 16, 32), np.float32)
        cache[..., slots, :] = 1
        return run([tuple(layer) for layer in cache])

    hidden, cache = hidden_with_noise([])
    assert np.flatnonzero(np.array(cache).any((0, 1, 2, 3, 5))).tolist() == [5, 6, 7, 8]
    np.testing.assert_array_equal(hidden_with_noise(list(range(5, 16)))[0], hidden)
    assert (hidden_with_noise([4])[0] != hidden).any(-1).all()


def test_a_trees_node_sees_only_its_ancestors(pair):
    draft, target = pair("specforge-eagle3")
    features, cache = features_of(draft, target)[0, :3, None], draft.empty_cache(4, PAGE_SIZE)

    @jax.jit
    def last_hidden(rows, hidden):
        span = Span.ragged(jnp.zeros(len(rows), int), jnp.arange(len(rows)), CAPACITY, PAGES, hidden)
        return draft(target, features[rows], jnp.array(TEXT.T)[rows], span, cache)[1][-1]

    as_sibling = last_hidden(np.arange(3), np.int32([[0], [0], [0b10]]))
    np.testing.assert_allclose(as_sibling, last_hidden(np.int32([0, 2]), None), atol=1e-5)


def test_eagle3s_default_taps_wait_for_a_target(tmp_path):
    draft = load(write_draft(tmp_path, "specforge-eagle3"))
    with pytest.raises(ValueError, match="for_target"):
        _ = draft.taps
    assert draft.for_target(abstract_model(TARGET | {"num_hidden_layers": 36}, "float32")).taps == (1, 17, 32)


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("z-lab-dflash", {"hidden_size": 128}, "another model: it needs a width of 64, not 128"),
        ("deepspec-dspark", {"num_hidden_layers": 8}, "6 layers, not 8"),
        ("speculators-dspark", {"vocab_size": 300}, "made for tiny/target: .* vocabulary of 259, not 300"),
        ("speculators-eagle3", {"num_hidden_layers": 3}, "output of layer 4, and this one has 3 layers"),
    ],
)
def test_another_target_is_refused(tmp_path, layout, changes, message):
    draft = load(write_draft(tmp_path, layout))
    draft.require_target(abstract_model(TARGET))
    with pytest.raises(ValueError, match=message):
        draft.require_target(abstract_model(TARGET | changes))


SOURCES = LAYOUTS["z-lab-dflash"]["dflash_config"]


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("z-lab-dflash", {"architectures": ["DFlash2DraftModel"]}, "architectures"),
        ("z-lab-dflash", {"dflash_config": SOURCES | {"use_swa": True}}, "use_swa"),
        ("z-lab-dflash", {"dflash_config": SOURCES | {"projector_type": "domino"}}, "projector_type"),
        ("z-lab-dflash", {"dflash_config": SOURCES | {"shift_label": True}}, "shift_label"),
        ("z-lab-dflash", {"dflash_config": {"target_layer_ids": [0, 2, 4]}}, "lacks mask_token_id"),
        ("z-lab-dflash", {"dflash_config": SOURCES | {"target_layer_ids": [0]}}, r"fc.weight is \[64, 192\]"),
        ("z-lab-dflash", WINDOWS | {"sliding_window": 3}, "sliding_window"),
        ("deepspec-dspark", {"markov_head_type": "rnn"}, "markov_head_type"),
        ("deepspec-dspark", {"markov_rank": 0}, "unexpected: markov_head"),
        ("speculators-dflash", {"speculators_model_type": "peagle"}, "speculators_model_type"),
        ("speculators-dflash", {"aux_hidden_state_layer_ids": [0, 1, 2]}, "aux_hidden_state_layer_ids"),
        ("speculators-dflash", {"target_hidden_size": 128}, "target_hidden_size"),
        ("specforge-eagle3", {"num_hidden_layers": 2}, "num_hidden_layers"),
        ("specforge-eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(tmp_path, layout, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load(write_draft(tmp_path, layout, **changes))


@pytest.mark.parametrize(("d2t", "message"), [(None, "needs a tensor d2t"), (np.full(96, 200), "outside")])
def test_a_smaller_vocabulary_needs_its_offsets(tmp_path, d2t, message):
    tensors = draft_tensors("specforge-eagle3", LAYOUTS["specforge-eagle3"]) | {"d2t": d2t}
    with pytest.raises(CheckpointError, match=message):
        load(write_draft(tmp_path, "specforge-eagle3", {k: v for k, v in tensors.items() if v is not None}))


def test_a_draft_takes_a_dtype_and_a_format(tmp_path):
    draft = load(write_draft(tmp_path, "speculators-dspark"), "bfloat16", quantize="int8")
    assert (draft.dtype, draft.quantize, draft.fc.weight.dtype) == (jnp.bfloat16, "int8", jnp.int8)
    assert draft.empty_cache(3, 8)[1][0].shape == (3, 2, 8, 32)


def test_an_mtp_head_is_read_when_asked_for_and_follows_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(write_qwen35(tmp_path / "model").parent)
    model = load("model", "bfloat16", quantize="int8")
    monkeypatch.chdir("/")
    draft = load_mtp(model)
    assert (draft.taps, draft.dtype, draft.quantize) == ((1,), jnp.bfloat16, "int8")


def test_a_model_without_an_mtp_head_says_so(target, tmp_path):
    with pytest.raises(CheckpointError, match="this model is a Llama"):
        load_mtp(target)
    with pytest.raises(CheckpointError, match="has no MTP head: none of its tensors"):
        load_mtp(load(write_qwen35(tmp_path, has_head=False)))
    with pytest.raises(CheckpointError, match="not loaded from a checkpoint"):
        load_mtp(abstract_model(json.loads((tmp_path / "config.json").read_text())))


def similarity(ours, theirs):
    return np.corrcoef(*(np.float32(array).ravel() for array in (ours, theirs)))[0, 1]


@pytest.mark.parametrize(
    "layout",
    [
        "specforge-dspark",
        slow("speculators-dspark"),
        slow("specforge-eagle3"),
        slow("mtp"),
    ],
)
def test_the_serving_form_scores_its_tokens_much_as_the_draft_does(pair, monkeypatch, layout):
    monkeypatch.setattr(serving, "SERVING_TOKENS", 64)
    draft, target = pair(layout)
    before, cheap = jax.tree.map(np.array, draft), draft.for_serving(target)
    assert jax.tree.all(jax.tree.map(np.array_equal, before, draft)), "the user's own is left as it was"
    assert jax.tree.structure(cheap) == jax.tree.structure(draft.for_serving(target))
    matrices = {
        path[-1]: node.format.name for path, node in nnx.iter_graph(cheap) if isinstance(node, Linear)
    }
    assert {"fc", "lm_head", "q_proj", "up_proj"} <= matrices.keys()
    assert {name for name in matrices if matrices[name] != "int4"} <= {"proj"}

    every, kept = (np.array(own.token_ids(np.arange(own.config.draft_vocabulary))) for own in (draft, cheap))
    markers = [token for token in (256, 257, 258) if token in every]
    assert kept.tolist() == [*every[: 64 - len(markers)], *markers]
    rounds = (lambda *args: block_rounds(*args)[0][0]) if isinstance(draft, BlockDraft) else chain_rounds
    exact = np.array(rounds(draft, target))[..., np.isin(every, kept)]
    assert similarity(rounds(cheap, target), exact) > 0.85  # with its tokens shuffled it is about 0


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"tie_word_embeddings": True}, {"quantize": "int8", "devices": 2}),
        slow({"tie_word_embeddings": True}, {}),
        slow({}, {"devices": 4}),
        slow({}, {"quantize": "lossless"}),
        slow({}, {"quantize": "awq+int4"}),
    ],
)
def test_the_serving_head_is_cut_from_any_targets(tmp_path, monkeypatch, changes, options):
    monkeypatch.setattr(serving, "SERVING_TOKENS", 64)
    target = with_random_weights(abstract_model(TARGET | changes, **options))
    target.stop_tokens = (257,)
    cheap = load(write_draft(tmp_path, "z-lab-dflash")).for_serving(target)
    assert {(leaf.is_fully_replicated, len(leaf.devices())) for leaf in jax.tree.leaves(cheap)} == {
        (True, target.devices)
    }
    outputs, cache = {}, target.empty_cache(1, CAPACITY)

    def both(target, cheap, cache):
        logits, _ = target.forward(
            TEXT,
            Span.causal(jnp.int32([0]), TEXT.size, CAPACITY)._replace(listener=outputs.__setitem__),
            cache,
        )
        return logits, cheap.logits(target, target.final_norm(outputs[5]))

    weights, structure = jax.tree.flatten(target)
    logits, ours = Devices(target.devices).jit(
        lambda weights, *rest: both(structure.unflatten(weights), *rest),
        (weight_specs(target), WHOLE, BY_HEAD),
        WHOLE,
    )(weights, cheap, cache)
    assert ours.dtype == jnp.bfloat16
    assert similarity(ours, np.array(logits)[..., [*range(63), 257]]) > 0.98


@pytest.mark.slow
def test_the_serving_form_rounds_experts_and_spares_routers_as_the_loader_does(tmp_path):
    model = load(write_qwen35(tmp_path, has_experts=True))
    cheap, loaded = load_mtp(model).for_serving(model), load_mtp(load(tmp_path, quantize="int4"))
    assert cheap.layers[0].mlp.experts.up_proj.format.name == "int4"
    for ours, theirs in zip(*(jax.tree.leaves(draft.layers) for draft in (cheap, loaded)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
