"""Where an adapter may lie, what it works with, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from quantised_cases import CASES, logits_of, quantised_tensors, write_pair
from safetensors.numpy import load_file, save_file
from support.tiers import slow
from test_checkpoints import assert_same
from tiny_adapters import factors, merged, write_adapter
from tiny_checkpoints import (
    CONFIG,
    END,
    TOKENIZER_CONFIG,
    byte_tokenizer,
    random_tensors,
    write_checkpoint,
    write_json,
)
from tiny_drafts import TARGET, write_draft, write_qwen35, write_target

import jax_mpk
from jax_mpk.bench import Workload
from jax_mpk.models import SHAPES, CheckpointError, load, load_abstract
from jax_mpk.models.layers.embedding import head_rows
from jax_mpk.packing import unpack

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
PROMPT = list(range(40, 52))
WITH_HEAD = ("_proj", "lm_head")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"))


def refusal(*arguments, **options):
    with pytest.raises(CheckpointError) as caught:
        load(*arguments, **options)
    return str(caught.value)


def greedy(model, **options):
    return jax_mpk.generate(model, PROMPT, max_tokens=12, stop_tokens=(), **options).tokens


def test_an_adapter_given_alone_or_beside_its_base(base, tmp_path):
    alone = write_adapter(tmp_path / "alone", base_model_name_or_path=str(base))
    model = load(base, adapter=alone)
    expected = load(write_checkpoint(tmp_path / "merged", merged(random_tensors(), factors())))
    np.testing.assert_allclose(logits_of(model), logits_of(expected), atol=1e-4)
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == len(factors())

    both = write_adapter(write_checkpoint(tmp_path / "both"), base_model_name_or_path="./gone")
    write_json(alone / "config.json", CONFIG)  # as some trainers leave one, without its weights
    for same in (load(alone), load(both), load(both, adapter=f"{both}/")):
        assert_same(same, model)
    shapes = [[leaf.shape for leaf in jax.tree.leaves(each)] for each in (load_abstract(alone), model)]
    assert shapes[0] == shapes[1]


def test_a_small_update_survives_16_bits(tmp_path):
    """Merged, most of it would be rounded away."""
    tensors = {key: value.astype(jnp.bfloat16) for key, value in random_tensors().items()}
    own, key = factors(spread=0.005), "model.layers.0.self_attn.q_proj.weight"
    wide = {key: np.float32(tensors[key])}
    update = merged(wide, own)[key] - wide[key]
    model = load(write_checkpoint(tmp_path / "base", tensors), adapter=write_adapter(tmp_path / "lora", own))
    apart = np.float32(model.layers[0].self_attn.q_proj.adapter(jnp.eye(48, dtype=jnp.bfloat16))).T
    rounded = np.float32(merged(wide, own)[key].astype(jnp.bfloat16)) - wide[key]
    assert (
        np.linalg.norm(apart - update) < 0.01 * np.linalg.norm(update) < np.linalg.norm(rounded - update) / 50
    )


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("awq", 1),
        slow("gptq v2, ordered, a short last group", 2),
        slow("fp8 by block", 1),
        slow("compressed nvfp4", 1),
    ],
)
def test_over_a_quantised_checkpoint(name, devices, tmp_path):
    declared, draw = CASES[name]
    stored, plain = quantised_tensors(draw)
    own = factors(plain)
    folder, reference = write_pair(tmp_path, declared, stored, merged(plain, own))
    model = load(folder, "float32", adapter=write_adapter(tmp_path / "lora", own), devices=devices)
    np.testing.assert_allclose(logits_of(model), logits_of(load(reference, "float32")), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "devices"), [("int8", 1), ("fp8", 1), ("int4", 1), ("int4", 3)])
def test_quantize_rounds_the_base_and_leaves_the_factors(quantize, devices, tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 192}
    tensors = random_tensors(CONFIG | sizes)
    folder, own = write_checkpoint(tmp_path / "base", tensors, **sizes), factors(tensors, WITH_HEAD)
    for path, module in nnx.iter_graph(load(folder, quantize=quantize)):
        if path and str(path[-1]).endswith(WITH_HEAD):
            key = ".".join(map(str, ["model"] * (len(path) > 1) + [*path, "weight"]))
            tensors[key] = np.ascontiguousarray(module.matrix("float32"))
    expected = load(write_checkpoint(tmp_path / "merged", merged(tensors, own), **sizes))
    model = load(folder, adapter=write_adapter(tmp_path / "lora", own), quantize=quantize, devices=devices)
    np.testing.assert_allclose(logits_of(model), logits_of(expected), atol=1e-4, rtol=1e-4)
    assert greedy(model) == greedy(expected, engine="xla")


@pytest.mark.slow
def test_lossless_weights_change_nothing(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 768, "num_hidden_layers": 1}
    tensors = random_tensors(CONFIG | sizes)
    folder = write_adapter(write_checkpoint(tmp_path, tensors, **sizes), factors(tensors))
    packed, plain = load(folder, "bfloat16", quantize="lossless"), load(folder, "bfloat16")
    assert len(jax.tree.leaves(packed)) > len(jax.tree.leaves(plain))
    jax.tree.map(np.testing.assert_array_equal, *(nnx.state(each, nnx.LoRAParam) for each in (packed, plain)))
    # The plain model holds its matrices transposed, so it sums in another order.
    np.testing.assert_array_equal(logits_of(packed), logits_of(unpack(packed)))
    assert greedy(packed) == greedy(unpack(packed))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["specforge-dspark", "speculators-eagle3", "adapted model"])
def test_a_draft_keeps_the_adapted_text(layout, tmp_path):
    folder = write_target(tmp_path / "base")
    model = load(folder, adapter=write_adapter(tmp_path / "lora", factors(random_tensors(TARGET), WITH_HEAD)))
    draft = model if layout == "adapted model" else load(write_draft(tmp_path / "draft", layout))
    assert greedy(model, draft=draft, guess_cost=0) == greedy(model, engine="xla")
    assert greedy(model, engine="xla") != greedy(load(folder), engine="xla")


@pytest.mark.slow
def test_the_mtp_head_is_that_of_the_base(tmp_path):
    tensors = load_file(write_qwen35(folder := tmp_path / "base") / "model.safetensors")
    own = factors({key: value for key, value in tensors.items() if "mtp" not in key}, ("up_proj", "lm_head"))
    model = load(write_adapter(tmp_path / "lora", own, base_model_name_or_path=str(folder)))
    assert greedy(model, speculate="mtp", guess_cost=0, engine="xla") == greedy(model, engine="xla")


def test_the_rows_that_a_draft_takes_of_the_head_are_adapted(base, tmp_path):
    own, rows = factors(ending="lm_head"), np.array([3, 200])
    head = load(base, adapter=write_adapter(tmp_path, own)).head
    expected = merged(random_tensors(), own)["lm_head.weight"][rows]
    np.testing.assert_allclose(head_rows(head, rows, "float32"), expected, atol=1e-4)


@pytest.mark.slow
def test_another_adapter_is_swapped_in_without_compiling(base, tmp_path, caplog):
    first = load(base, adapter=write_adapter(tmp_path / "first"))
    second = load(base, adapter=write_adapter(tmp_path / "second", factors(seed=1, rank=9), r=9))
    engine, expected = jax_mpk.Engine(first, max_batch=1, context=64), greedy(second, engine="xla")
    with jax.log_compiles():
        assert engine.submit(PROMPT, max_tokens=12).result().tokens != expected
        assert "Compiling" in caplog.text
        caplog.clear()
        nnx.update(first, nnx.state(second, nnx.LoRAParam))
        assert engine.submit(PROMPT, max_tokens=12).result().tokens == expected
        assert "Compiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"devices": 3}], ids=str)
def test_the_factors_can_be_trained_further(options, tmp_path):
    tensors = random_tensors(CONFIG | {"intermediate_size": 96})
    folder = write_adapter(write_checkpoint(tmp_path, tensors, intermediate_size=96), factors(tensors))
    graph, adapters, frozen = nnx.split(load(folder, **options), nnx.LoRAParam, ...)

    @jax.jit
    @jax.value_and_grad
    def loss(adapters, frozen):
        return -jax.nn.log_softmax(logits_of(nnx.merge(graph, adapters, frozen)))[..., 7].mean()

    before, slopes = loss(adapters, frozen)
    trained = jax.tree.map(lambda value, slope: value - 0.01 * slope, adapters, slopes)
    assert loss(trained, frozen)[0] < before - 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "batch"), [(None, 1), (None, 8), ("int4", 1)])
def test_a_real_sized_model_has_no_slow_path(quantize, batch, tmp_path):
    write_json(tmp_path / "config.json", SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 2})
    shapes = {
        ".".join(map(str, ["model", *path, "weight"])): np.broadcast_to(0, module.shape)
        for path, module in nnx.iter_graph(load_abstract(tmp_path))
        if path and str(path[-1]).endswith("_proj")
    }
    adapter = write_adapter(tmp_path / "lora", factors(shapes))
    model = load_abstract(tmp_path, adapter=adapter, quantize=quantize)
    workload = Workload("8b", model, batch, page_size=64)
    report = str(jax_mpk.explain(workload.step(), *workload.abstract_arguments(), target="h100"))
    assert "lora.py" in report
    assert "No slow paths" in report


def test_the_adapters_tokenizer_and_template_win(tmp_path):
    def prompt():
        model = load(folder, adapter=own)
        tokens = model.tokenizer.encode_chat([{"role": "user", "content": "hi"}])
        return model.tokenizer.decode(tokens, keep_special=True), model.stop_tokens

    folder, own = write_checkpoint(tmp_path / "base"), write_adapter(tmp_path / "lora")
    (folder / "chat_template.jinja").write_text("base {{ messages[0].content }}")
    assert prompt() == ("base hi", (END,))
    declared = {"chat_template": "{{ messages[0].content }}{{ eos_token }}", "eos_token": "<|pad|>"}
    write_json(own / "tokenizer_config.json", TOKENIZER_CONFIG | declared)
    assert prompt() == ("hi<|pad|>", (END, END + 1))
    (own / "tokenizer_config.json").unlink()
    (own / "chat_template.jinja").write_text("own {{ messages[0].content }}")
    assert prompt() == ("own hi", (END,))
    (inner := byte_tokenizer()).add_tokens(["hi"])
    inner.save(str(own / "tokenizer.json"))
    assert load(folder, adapter=own).tokenizer.encode("hi") == [259]


def test_options_that_are_off_are_passed_over(base, tmp_path):
    off = {"use_dora": False, "use_later": False, "later_config": None, "later": {}, "target_parameters": []}
    assert_same(
        load(base, adapter=write_adapter(tmp_path / "a", **off)),
        load(base, adapter=write_adapter(tmp_path / "b")),
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "DoRA (use_dora is true), which is not supported: merge it"),
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"peft_type": None}, "lacks peft_type"),
        ({"lora_parameters": {"rank": 8}}, "MLX"),
        ({"task_type": "SEQ_CLS"}, 'task_type is "SEQ_CLS"'),
        ({"alora_invocation_tokens": [1]}, "Activated LoRA"),
        *(({"init_lora_weights": start}, start) for start in ("pissa_niter_4", "olora", "loftq", "later")),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "replicated layers"),
        ({"use_later": True}, "an unknown option (use_later is true)"),
        ({"later_gain": 0}, "later_gain"),
        ({"r": "4"}, 'gives r as "4"'),
        ({"lora_alpha": None}, "lacks lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"alpha_pattern": {"(": 2}}, "valid regular expressions"),
        ({"modules_to_save": "lm_head"}, "a list of modules"),
        ({"r": 8}, "lora_A.weight is [4, 80] instead of [8, 80]"),
        ({"target_modules": ["q_proj"]}, "not targeted by its config"),
        ({"layers_to_transform": [1]}, "not targeted by its config: base_model.model.model.layers.0"),
        ({"lora_bias": True}, "missing"),
        ({"modules_to_save": ["lm_head"]}, "missing: lm_head.weight"),
        ({"trainable_token_indices": [3]}, "missing: trainable_tokens_delta"),
    ],
    ids=str,
)
def test_a_config_is_refused_before_the_bases_weights_are_needed(changes, cause, tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    assert cause in refusal(tmp_path, adapter=write_adapter(tmp_path / "lora", **changes))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (f"{QUERY}.lora_magnitude_vector", np.ones(48, "f"), f"unexpected: {QUERY}.lora_magnitude_vector"),
        (f"{QUERY}.lora_B.bias", np.ones(48, "f"), f"unexpected: {QUERY}.lora_B.bias"),
        ("base_model.model.v_head.summary.weight", np.ones((1, 48), "f"), "unexpected"),
        (f"{QUERY}.lora_A.weight".replace(".0.", ".2."), np.ones((4, 48), "f"), "unexpected"),
        (f"{QUERY}.lora_A.weight", np.ones(0, "f"), "is [0] instead of [4, 48]"),
        (f"{QUERY}.lora_A.weight", np.ones((4, 48), "i1"), "stored as I8"),
        (f"{QUERY}.lora_B.weight", np.full((48, 4), np.nan, "f"), "not finite"),
        (f"{QUERY}.lora_B.weight", None, "missing: the factors of model.layers.0.self_attn.q_proj"),
        ("model.layers.0.mlp.experts.3.w1.lora_A.weight", np.ones((4, 48), "f"), "adapts experts"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_tensor_is_refused(key, value, cause, base, tmp_path):
    tensors = {key: value for key, value in (factors() | {key: value}).items() if value is not None}
    assert cause in refusal(base, adapter=write_adapter(tmp_path, tensors))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"hidden_size": 96}, "wrong shape"),
        ({"num_hidden_layers": 1}, "missing: the factors of model.layers.1"),
    ],
)
def test_an_adapter_of_another_base(other, cause, base, tmp_path):
    message = refusal(base, adapter=write_adapter(tmp_path, factors(random_tensors(CONFIG | other))))
    assert cause in message
    assert "give the base that it was trained on" in message


def test_weights_beside_an_adapter_are_never_passed_over(base, tmp_path):
    both = write_adapter(write_checkpoint(tmp_path, shards=2), base_model_name_or_path=str(base))
    (both / "model.safetensors.index.json").unlink()
    assert "restore the index" in refusal(both)
    for shard in both.glob("model-*"):
        shard.rename(both / f"pytorch_{shard.stem}.bin")
    assert "a model in pickles" in refusal(both)


def test_a_folder_that_lacks_something(base, tmp_path):
    folder = write_adapter(tmp_path / "run/step-5")
    assert "names no base model" in refusal(folder)
    assert "holds step-5/adapter_config.json: give that" in refusal(base, adapter=folder.parent)
    assert "is no PEFT adapter" in refusal(base, adapter=base)
    assert "adapter's name is empty" in refusal(base, adapter="")
    assert "an adapter for ./gone" in refusal(write_adapter(folder, base_model_name_or_path="./gone"))
    assert "holds an adapter itself" in refusal(write_adapter(folder, base_model_name_or_path=str(folder)))
    assert "an adapter of its own" in refusal(folder, adapter=write_adapter(tmp_path / "second"))
    assert "draft takes no adapter" in refusal(
        write_draft(tmp_path / "draft", "z-lab-dflash"), adapter=folder
    )
    save_file({}, weights := folder / "adapter_model.safetensors")
    assert "has no tensors" in refusal(base, adapter=folder)
    weights.write_bytes(b"cut")
    assert "truncated or damaged" in refusal(base, adapter=folder)
    pickle = weights.rename(folder / "adapter_model.bin")
    assert "safe_serialization=True" in refusal(base, adapter=folder)
    pickle.unlink()
    assert "has no adapter_model.safetensors" in refusal(base, adapter=folder)
