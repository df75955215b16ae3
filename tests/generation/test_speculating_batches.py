"""Requests that speculate side by side get the text and the logprobs of plain decoding."""

import random

import jax
import numpy as np
import pytest
from flax import nnx
from support.tiers import slow
from texts import HYBRIDS, never_in_passes, restless, small_model
from tiny_checkpoints import random_tensors, write_checkpoint
from tiny_drafts import TARGET, write_draft, write_qwen35

from jax_mpk import Engine, generate
from jax_mpk.generation.runner.programs import programs_for
from jax_mpk.generation.runner.runner import Runner
from jax_mpk.generation.speculation.proposers.learned import AutoregressiveProposer, BlockProposer
from jax_mpk.generation.speculation.trees import HOPELESS
from jax_mpk.models import Span, load
from jax_mpk.models.drafts import BlockDraft, Draft

SIZES = {"max_batch": 4, "batch_sizes": [], "context": 96, "page_size": 8, "prefill_chunk": 32}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.2, "presence_penalty": 0.1}
STYLES = [{}, {"temperature": 1.5, "top_k": 20}, PENALTIES, {"temperature": 0.7, "top_p": 0.9, **PENALTIES}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Few tokens are likely, so even a random draft is right at times."""
    tensors = random_tensors(TARGET)
    tensors["lm_head.weight"][4:] *= 0.1
    tensors["lm_head.weight"] *= 4
    return write_checkpoint(tmp_path_factory.mktemp("target"), tensors, **TARGET)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def options_for(kind, model, folder):
    if kind in ("lookup", "mtp"):
        return {"speculate": kind}
    if kind == "model":
        return {"draft": model}
    draft = load(write_draft(folder / "draft", kind))
    if draft.lm_head is not None:  # so that it favours the model's likely tokens
        ids = draft.token_ids(np.arange(draft.config.draft_vocabulary))
        draft.lm_head.kernel[...] *= np.where(np.argsort(np.argsort(ids)) < 4, 4, 0.1)
    return {"draft": draft}


def traffic(engine, styles=STYLES, shares=True, count=9):
    draw, requests = random.Random(0), []
    common = draw.choices(range(6), k=30)
    for number in range(count):
        prompt = [*common[: draw.choice([0, 11, 30]) * shares], 10 + number]
        prompt += draw.choices(range(6), k=draw.choice([0, 3, 20]))
        style = styles[number % len(styles)] | {"max_tokens": draw.choice([1, 12, 40, 40]), "stop_tokens": []}
        requests.append(engine.submit(prompt, seed=number, logprobs=2 if len(styles) > 1 else None, **style))
        for _ in range(draw.randrange(5)):
            engine.step()
    return [(request.prompt, request.result()) for request in requests]


def assert_as_plain(model, engine, **options):
    plain, ours = traffic(Engine(model, engine="xla", **SIZES), **options), traffic(engine, **options)
    for (_, expected), (_, found) in zip(plain, ours, strict=True):
        assert found.tokens == expected.tokens
        for one, other in zip(found.logprobs or (), expected.logprobs or (), strict=True):
            assert one.token == other.token
            np.testing.assert_allclose(
                [one.logprob, *np.ravel(one.top)], [other.logprob, *np.ravel(other.top)], atol=2e-4
            )
    assert engine.status().totals.guessing_steps
    return ours


@pytest.mark.parametrize(
    ("kind", "size", "engine"),
    [
        ("z-lab-dflash", 16, "xla"),
        ("lookup", 8, "xla"),
        slow("z-lab-dflash", 16, "mpk"),
        slow("model", 13, "mpk"),
        slow("lookup", 64, "mpk"),
        slow("specforge-dspark", 5, "mpk"),
        slow("speculators-dspark", 40, "xla"),
        slow("specforge-eagle3", 12, "mpk"),
        slow("speculators-eagle3", 64, "xla"),
        slow("speculators-eagle3", 2, "xla"),
    ],
)
def test_every_kind_of_draft_keeps_the_text_and_the_logprobs(model, tmp_path, kind, size, engine):
    options = options_for(kind, model, tmp_path) | {"tree_size": size, "guess_cost": 0, "engine": engine}
    engine = Engine(model, **options, **SIZES)
    engine.warm_up(background=True)  # whose one general program serves them all
    engine._core._runner.catalog.stop()
    assert_as_plain(model, engine)
    totals = engine.status().totals
    assert totals.tokens > totals.row_steps or "speculators" in kind or "eagle" in kind


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        ("qwen3.5-27b", "xla"),
        *(slow(family, "mpk") for family in ("qwen3.5-27b", "nemotron-3-nano", "lfm2-1.2b")),
    ],
)
def test_recurrent_layers_take_in_only_accepted_tokens(family, engine, monkeypatch):
    model, _ = small_model(family, **HYBRIDS[family]), restless(monkeypatch)
    rival = small_model("llama-3.2-1b", vocab_size=model.vocabulary)
    nnx.update(rival.embed_tokens, nnx.state(model.token_table))  # so that they often agree
    engine = Engine(model, draft=rival, guess_cost=1.5, engine=engine, **SIZES)
    assert_as_plain(model, engine, styles=[{"temperature": 3}])
    totals = engine.status().totals
    assert totals.tokens > 1.1 * totals.row_steps and totals.guessing_steps < totals.steps


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["xla", "mpk"])
def test_a_hybrids_own_mtp_head_drafts_for_it(tmp_path, engine):
    model = load(write_qwen35(tmp_path))
    assert_as_plain(
        model, Engine(model, speculate="mtp", guess_cost=0, engine=engine, **SIZES), styles=STYLES[1:2]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["z-lab-dflash", "specforge-eagle3"])
def test_a_learned_draft_runs_beside_a_model_on_two_devices(folder, model, tmp_path, kind):
    options = options_for(kind, model, tmp_path) | {"guess_cost": 0}
    assert_as_plain(model, Engine(load(folder, devices=2), **options, **SIZES), styles=[{}])


@pytest.mark.slow
def test_a_large_batch_drafts_shorter_blocks(model, tmp_path):
    options = {"draft": load(write_draft(tmp_path, "z-lab-dflash", block_size=16)), "guess_cost": 0}
    prompts, common = [[token] for token in range(12)], {"max_tokens": 30, "engine": "xla"}
    ours = generate(model, prompts, **options, **common)
    assert ours == generate(model, prompts, **common) and ours[0].statistics.tokens_per_step > 1


class Own(nnx.Module):
    """Hides all but what the engine asks of a user's model."""

    def __init__(self, inner):
        self.inner, self.vocabulary, self.context = inner, inner.vocabulary, inner.context

    def empty_cache(self, pages, page_size):
        return self.inner.empty_cache(pages, page_size)

    def forward(self, tokens, span, cache):
        return self.inner.forward(tokens, span, cache)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lookup", "model", "deepspec-dspark"])
def test_a_model_of_ones_own_speculates(model, tmp_path, kind):
    options = options_for(kind, model, tmp_path) | {"guess_cost": 0, "engine": "xla"}
    assert_as_plain(model, Engine(Own(model), **options, **SIZES), styles=[{}])


def test_a_window_that_is_narrower_than_the_tree_is_found_in_a_model_of_ones_own():
    with pytest.raises(ValueError, match="sliding window of 8"):
        Engine(Own(small_model("gemma-3-1b")), speculate="lookup", tree_size=9)


def test_a_draft_of_nans_changes_nothing(model, tmp_path):
    draft = load(write_draft(tmp_path, "z-lab-dflash"))
    draft.fc.kernel[...] *= np.nan
    ours = generate(model, [[1, 2], [3]], max_tokens=20, draft=draft, guess_cost=0, engine="xla")
    assert ours == generate(model, [[1, 2], [3]], max_tokens=20, engine="xla")


def test_a_batch_too_large_for_trees_takes_plain_steps(model, monkeypatch):
    batches, run, expected = [], Runner.run, generate(model, [1], max_tokens=90, engine="xla")
    monkeypatch.setattr(Runner, "run", lambda runner, batch: batches.append(batch) or run(runner, batch))
    monkeypatch.setattr("jax_mpk.generation.runner.setup._FREE_ROWS", 32)  # as few as on a CPU
    sizes = SIZES | {"max_batch": 20, "batch_sizes": [2]}
    engine = Engine(model, draft=model, guess_cost=1.5, engine="xla", **sizes)
    first = engine.submit([1], max_tokens=90)
    while len(first.tokens) < 5:
        engine.step()
    others = [engine.submit([token], max_tokens=8) for token in range(19)]
    assert first.result() == expected and others[1].tokens == first.tokens[:8]
    kinds = [(len(batch.decodes) > 2, batch.speculates) for batch in batches]
    assert (True, True) not in kinds and kinds[0] == kinds[-1] == (False, True) and (True, False) in kinds


def logprobs_along(model, draft, text, path):
    """What the draft gives each token of a path after a text, from one pass with no kept cache."""
    length, heard, pages = len(text), {}, np.int32([[0]])
    tokens = np.int32([np.pad([*text, *path], (0, 128 - length - len(path)))])

    @jax.jit
    def run(model, draft, tokens, last):
        span = Span.causal(np.int32([0]), 128, 128, pages)
        model.forward(tokens, span._replace(listener=heard.__setitem__), model.empty_cache(1, 128))
        features = draft.fuse(model, [heard[tap] for tap in draft.taps])
        cache = draft.store(model, features, jax.numpy.roll(tokens, -1), span, draft.empty_cache(1, 128))
        previous = jax.lax.dynamic_slice_in_dim(tokens, last, len(path), 1)
        if isinstance(draft, BlockDraft):
            logits = draft.logits(model, draft(model, previous[:, 0], last[None], cache, pages)[0])
            bias = draft.transition(previous)
            return logits[0, : len(path)] + (0 if bias is None else bias[0])
        own, steps = features[:, last - 1, None], []
        for step in range(len(path)):
            at = Span.causal(last[None] - 1 + step, 1, 128, pages)
            own, hidden, cache = draft(model, own, previous[:, step, None], at, cache)
            steps.append(draft.logits(model, hidden)[0, 0])
        return jax.numpy.stack(steps)

    with jax.default_matmul_precision("highest"):
        logprobs = jax.nn.log_softmax(
            _REFERENCES.setdefault((id(draft), len(path)), run)(model, draft, tokens, length - 1)
        )
    ids = draft.token_ids(np.arange(logprobs.shape[1])).tolist()
    return np.clip([row[ids.index(token)] for row, token in zip(logprobs, path, strict=True)], -12, -1e-3)


_REFERENCES = {}


@pytest.mark.parametrize("kind", ["specforge-eagle3", slow("z-lab-dflash"), slow("speculators-dspark")])
@pytest.mark.parametrize("rides", [True, slow(False)])
def test_a_learned_draft_always_sees_its_whole_text(model, tmp_path, kind, rides, monkeypatch):
    """Whether that was prefilled in a pass or in a step, found in the prefix cache, decoded or accepted."""
    proposed, is_block = [], "eagle" not in kind
    propose = (proposer := BlockProposer if is_block else AutoregressiveProposer).propose

    def recorded(self, weights, held, texts, *others):
        trees, held = propose(self, weights, held, texts, *others)
        jax.debug.callback(
            lambda *rows: proposed.extend(zip(*map(np.asarray, rows), strict=True)), *texts[:2], *trees
        )
        return trees, held

    monkeypatch.setattr(proposer, "propose", recorded)
    monkeypatch.setattr(Draft, "for_serving", Draft.for_target)
    restless(monkeypatch)
    programs_for.cache_clear()
    options = options_for(kind, model, tmp_path) | {"tree_size": 8, "guess_cost": 1.5, "engine": "xla"}
    engine = Engine(model, **options, **SIZES, step_tokens=8 * rides)
    answers = assert_as_plain(
        model, never_in_passes(engine) if rides else engine, styles=[{}], shares=is_block, count=24
    )
    programs_for.cache_clear()
    _REFERENCES.clear()

    draft, texts, checked = options["draft"].for_target(model), [[*p, *c.tokens] for p, c in answers], 0
    for text, position, tokens, ancestors, gains in proposed:
        text, node = text[: position + 1].tolist(), ancestors.sum(-1).argmax()
        if gains[1] > HOPELESS and position and any(own[:-1][: len(text)] == text for own in texts):
            expected = logprobs_along(model, draft, text, tokens[ancestors[node]][1:].tolist())
            np.testing.assert_allclose(gains[ancestors[node]][1:], np.cumsum(expected), atol=2e-3)
            checked += 1
    assert checked > 20
