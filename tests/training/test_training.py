"""A draft is distilled from a model's own text, into a folder that `load` opens."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file
from support.tiers import slow
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint
from tiny_drafts import LAYERS, WINDOWS, write_draft, write_qwen35
from typer.testing import CliRunner

from benchmarks import acceptance
from jax_mpk import generate, load, train_draft
from jax_mpk.cli import app
from jax_mpk.cli.train_draft import read_prompts
from jax_mpk.models import Span, attend
from jax_mpk.training import train
from jax_mpk.training.corpus import Corpus, Writer
from jax_mpk.training.distillation import Distiller, block_logits
from jax_mpk.training.folder import Folder
from jax_mpk.training.prompts import prompts_for

TINY = CONFIG | {"hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 96}
QUICK = {"layers": 1, "engine": "xla", "on_progress": None}
# From train_draft(model, folder, max_texts=1000, max_steps=1000, **QUICK), with no verifier's name.
STORED = Path(__file__).with_name("trained_draft")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), random_tensors(TINY), **TINY)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def tokens_per_round(draft, target, texts):
    """Round by round, through the calls that the engine makes."""
    draft = draft.for_target(target)
    rounds = sum(acceptance.chain_rounds(draft, target, *text, target.context) for text in texts)
    return sum(len(tokens) - prompt_length for tokens, prompt_length in texts) / rounds


def test_a_stored_draft_opens_and_still_predicts_its_model(model):
    prompts = [model.tokenizer.encode_chat([{"role": "user", "content": f"Say {word}."}]) for word in "abcd"]
    answers = generate(model, prompts, max_tokens=60, engine="xla")
    texts = [(prompt + answer.tokens, len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)]
    assert tokens_per_round(load(STORED), model, texts) > 1.15  # untrained it keeps 1.01, and trained 1.3


@pytest.mark.slow
def test_the_benchmark_counts_a_chain_and_a_tree(tmp_path, capsys):
    source = str(write_checkpoint(tmp_path, random_tensors(TINY), **TINY | {"max_position_embeddings": 256}))
    options = [
        "--model",
        source,
        "--each",
        "2",
        "--max-tokens",
        "39",
        "--dtype",
        "float32",
        "--engine",
        "xla",
    ]
    acceptance.main([*options, "--draft", str(STORED), "--tree-sizes"])
    acceptance.main([*options, "--draft", source, "--tree-sizes", "4"])
    chain, tree = map(json.loads, capsys.readouterr().out.splitlines())
    assert sum(len(lines.strip().splitlines()) for lines in acceptance.PROMPTS.values()) == 50
    assert chain["chain"] == 8 and chain["tokens_per_round"] > 1
    assert tree["tokens_per_round"] == tree["code"] == 3, "a model accepts all that it drafts itself"


def test_many_anchors_in_one_pass_are_as_each_alone(tmp_path):
    changes = {"transformer_layer_config": LAYERS | WINDOWS | {"layer_types": ["sliding_attention"] * 2}}
    draft = load(write_draft(tmp_path, "speculators-dspark", sliding_window_non_causal=True, **changes))
    generator, anchors = np.random.default_rng(0), np.int32([[0, 3, 11], [9, 9, 4]])
    tokens, tapped = generator.integers(0, 259, (2, 16)), generator.standard_normal((2, 16, 192), np.float32)

    @jax.jit
    def alone(anchors):
        span, own = Span.causal(jnp.zeros(2, int), 16, 16), anchors[:, None] + jnp.arange(4)
        cache = draft.store(None, draft.fuse(None, [tapped]), tokens, span, draft.empty_cache(2, 16))
        previous = jnp.take_along_axis(tokens, own, 1)
        return draft.logits(None, draft(None, previous[:, 0], anchors, cache)[0]) + draft.transition(previous)

    expected = np.stack([alone(column) for column in anchors.T], 1)
    np.testing.assert_allclose(jax.jit(block_logits)(draft, tokens, tapped, anchors), expected, atol=1e-4)


class Own(nnx.Module):
    """A model of a user's, with no tokenizer. Its layers are not all offered."""

    vocabulary, context = 24, 32

    def __init__(self, taps=(1,)):
        rngs, self.taps = nnx.Rngs(0), taps
        self.embed, self.head = nnx.Embed(24, 32, rngs=rngs), nnx.Linear(32, 24, rngs=rngs)

    def empty_cache(self, pages, page_size):
        return [(jnp.zeros((pages, 1, page_size, 32)),) * 2]

    def forward(self, tokens, span, cache):
        x = self.embed(tokens)
        mixed, own = attend(*[x[:, :, None]] * 3, span, cache[0], 1.0)
        for depth in self.taps:
            span.tap(depth, x + mixed / 8)
        return 40 * self.head(x + mixed / 8), [own]


def test_a_model_of_ones_own_gets_a_draft_whose_acceptance_is_as_reported(tmp_path, monkeypatch):
    held_out, measure = [], Distiller.tokens_per_round
    monkeypatch.setattr(
        Distiller, "tokens_per_round", lambda *args: held_out.append(args[-1]) or measure(*args)
    )
    statuses, model = [], Own()
    status = train_draft(
        model, tmp_path, max_texts=32, max_steps=100, **QUICK | {"on_progress": statuses.append}
    )

    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert (status.steps, status.progress, status.texts) == (100, 1, 32) and statuses[-1] == status
    untrained = next(each for each in statuses if each.steps)
    assert status.loss < untrained.loss / 2 and status.tokens_per_round > untrained.tokens_per_round + 1
    draft = load(tmp_path)
    assert draft.taps == (1,) and draft.config.has_embedding
    # The saved weights are rounded to bfloat16.
    assert tokens_per_round(draft, model, held_out[-1]) == pytest.approx(status.tokens_per_round, rel=0.05)


def test_a_model_that_taps_nothing_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Own.forward must call span.tap"):
        train_draft(Own(taps=()), tmp_path / "draft")
    with pytest.raises(ValueError, match=r"Own.forward must call span.tap"):
        load(STORED).require_target(Own(taps=()))
    with pytest.raises(ValueError, match="an embedding and a head to share"):
        load(STORED).require_target(Own())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "minutes must be a positive"),
        ({"minutes": float("nan")}, "minutes must be a positive"),
        ({"layers": 0}, "layers"),
        ({"seed": -1}, "seed"),
        ({"engine": "tpu"}, "engine must be"),
        ({"prompts": "prompts.txt"}, "a list of prompts"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": ["Hi", [999]]}, "Prompt 2 cannot be used"),
        ({"prompts": [[{"content": "Hi"}]]}, "Prompt 1 .*role"),
        ({"prompts": [["Hi", "Yo"]]}, "Prompt 1 cannot be used"),
        ({"prompts": ["long " * 50]}, "Every prompt has over 72 tokens"),
    ],
)
def test_bad_options_are_refused_before_a_folder_is_made(model, tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train_draft(model, tmp_path / "draft", **options)
    assert not any(tmp_path.iterdir())


def test_a_folder_that_is_not_its_own_is_left_alone(model, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for out in (folder, folder / "config.json"):
        with pytest.raises(ValueError, match="neither an empty folder nor an unfinished training"):
            train_draft(model, out)
    result = CliRunner().invoke(app, ["train-draft", "--model", "./absent", "--out", str(folder)])
    assert result.exit_code == 1 and "neither an empty folder" in result.stderr
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_takes_one_training_at_a_time_and_only_the_same_again(tmp_path):
    with Folder.claimed(tmp_path, {"seed": 0}) as folder:
        folder.write("texts", {"tokens": np.arange(3)}, {"texts": 1})
        with pytest.raises(ValueError, match="being trained"), Folder.claimed(tmp_path, {"seed": 0}):
            pass
    with pytest.raises(ValueError, match="differs in its seed"), Folder.claimed(tmp_path, {"seed": 1}):
        pass
    with Folder.claimed(tmp_path, {"seed": 0}) as folder:
        assert folder.read("texts")[1] == {"texts": 1}


def test_the_model_is_handed_the_start_of_a_users_turn(model):
    prompts = prompts_for(model, None, seed=0)
    start, end = (
        model.tokenizer.decode(part, keep_special=True) for part in (prompts.openings[0], prompts.closing)
    )
    assert (start, end) == ("<|start|>user: What is", "<|end|>\n<|start|>assistant: ")


def test_prompts_are_read_as_lines_or_as_json(tmp_path):
    question, answer = ({"role": role, "content": "Hi"} for role in ("user", "assistant"))
    lines = ['"One\\nTwo"', "", "[1, 2]", json.dumps({"messages": [question, answer]}), '{"prompt": "Three"}']
    for name in ("a.jsonl", "a.txt"):
        (tmp_path / name).write_text("\r\n".join(lines), "utf-8-sig")
    assert read_prompts(tmp_path / "a.jsonl") == ["One\nTwo", [1, 2], [question], "Three"]
    assert read_prompts(tmp_path / "a.txt") == list(filter(None, lines))
    for text, message in [("{", "Line 1 of .* not valid JSON"), ("\n3", "Line 2 of"), (" ", "no prompts")]:
        (tmp_path / "a.jsonl").write_text(text)
        with pytest.raises(ValueError, match=message):
            read_prompts(tmp_path / "a.jsonl")


@pytest.mark.slow
def test_the_users_prompts_come_first_and_those_held_out_are_never_trained_on(model):
    with pytest.warns(UserWarning, match="1 prompts of over 72 tokens are left out"):
        prompts = prompts_for(model, [f"Say {number}." for number in range(20)] + ["long " * 50], seed=0)
    corpus = Corpus()
    for texts in (30, 80):  # with an interruption
        corpus = Corpus.of(corpus.arrays())
        for _ in Writer(corpus, prompts, 8, seed=0).write(model, "xla"):
            if len(corpus.training) == texts:
                break
    trained, held_out = ([text.prompt for text in part] for part in (corpus.training, corpus.held_out))
    assert held_out == prompts.given[:2] and trained[:72] == prompts.given[2:] * 4
    assert not set(trained[72:]) & set(prompts.given)
    greedy = generate(model, list(held_out[0]), engine="xla").tokens
    assert corpus.held_out[0].answer.tolist() == greedy


@pytest.mark.slow
def test_an_interrupted_training_ends_as_an_unbroken_one_does(model, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(train, "_CPU_BYTES", 1)  # so that the texts take turns
    options, seen = QUICK | {"minutes": 1e9, "max_texts": 24, "max_steps": 12}, []

    def interrupt(status):
        if status.steps == 5:
            raise KeyboardInterrupt

    train_draft(model, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train_draft(model, tmp_path / "broken", **options | {"on_progress": interrupt})
    load(tmp_path / "broken").require_target(model)
    with pytest.raises(ValueError, match="differs in its model"):
        train_draft(jax.tree.map(lambda weight: 2 * weight, model), tmp_path / "broken", **options)
    train_draft(model, tmp_path / "broken", **options | {"on_progress": seen.append})

    assert [status.steps for status in seen] == list(range(6, 13))
    whole, broken = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken"))
    assert jax.tree.all(jax.tree.map(np.array_equal, whole, broken))


@pytest.mark.parametrize(
    ("write", "flags"),
    [
        slow(lambda folder: write_checkpoint(folder, random_tensors(TINY), **TINY), ["--devices", "2"]),
        slow(write_qwen35, ["--dtype", "bfloat16", "--quantize", "int8"]),
    ],
)
def test_the_command_trains_for_a_sharded_or_a_recurrent_model(tmp_path, write, flags):
    source, out = write(tmp_path / "model"), tmp_path / "draft"
    (tmp_path / "prompts.txt").write_text("Hi\nWhy?\n")
    arguments = ["--model", source, "--out", out, "--prompts", tmp_path / "prompts.txt", "--minutes", 0.01]
    result = CliRunner().invoke(app, ["train-draft", *map(str, arguments), "--layers", "1", *flags])
    assert result.exit_code == 0, result.stderr
    assert "tokens a round on held-out prompts" in result.stderr and f"--draft {out}" in result.stdout
    load(out).require_target(load(source))
