"""Checkpoints as people have them, and the ways in which they break."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_checkpoints import (
    CONFIG,
    END,
    TEMPLATE,
    TOKENIZER_CONFIG,
    random_tensors,
    write_checkpoint,
    write_json,
)

from jax_mpk.models import CheckpointError, load, load_abstract, memory

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load(write_checkpoint(tmp_path_factory.mktemp("plain")))


def assert_same(model, other):
    assert model.config == other.config
    assert model.stop_tokens == other.stop_tokens
    assert model.tokenizer.encode_chat(HELLO) == other.tokenizer.encode_chat(HELLO)
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def refusal(folder, **options):
    with pytest.raises(CheckpointError) as caught:
        load(folder, **options)
    message = str(caught.value)
    assert "\n" not in message and message.endswith(".")
    return message


def test_matrices_are_held_as_in_by_out(plain):
    stored = random_tensors()["model.layers.0.mlp.up_proj.weight"]
    np.testing.assert_array_equal(plain.layers[0].mlp.up_proj.kernel[...], stored.T)


def test_shards_in_a_path_with_spaces(plain, tmp_path):
    progress = []
    folder = write_checkpoint(tmp_path / "my [modèle] folder", shards=3)
    assert_same(load(str(folder), on_progress=lambda *done: progress.append(done)), plain)
    assert progress == sorted(progress) and progress[-1] == (memory.size_in_bytes(plain),) * 2


@pytest.mark.parametrize("prefix", ["", "_orig_mod.model.", "module.language_model.model."])
def test_key_prefixes(prefix, plain, tmp_path):
    tensors = {prefix + key.removeprefix("model."): value for key, value in random_tensors().items()}
    tensors[prefix + "layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    assert_same(load(write_checkpoint(tmp_path, tensors)), plain)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf(encoding, plain, tmp_path):
    write_checkpoint(tmp_path, shards=2)
    write_json(tmp_path / "tokenizer_config.json", TOKENIZER_CONFIG | {"chat_template": None})
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert_same(load(tmp_path), plain)


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
def test_every_stored_dtype_loads_as_every_other(stored, tmp_path):
    tensors = {key: value.astype(jnp.dtype(stored)) for key, value in random_tensors().items()}
    write_checkpoint(tmp_path, tensors)
    for asked in (None, "float32", jnp.float16, "bfloat16"):
        model, dtype = load(tmp_path, asked), jnp.dtype(asked or stored)
        assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {dtype}
        np.testing.assert_array_equal(
            model.layers[1].self_attn.q_proj.kernel[...], tensors[QUERY].T.astype(dtype)
        )


@pytest.mark.parametrize("key", ["torch_dtype", "dtype"])
def test_the_config_names_the_default_dtype(key, tmp_path):
    write_checkpoint(tmp_path, **{key: "float16"})
    assert load(tmp_path).dtype == load_abstract(tmp_path).dtype == jnp.float16


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_head_is_held_once(stored, tmp_path):
    tensors = random_tensors()
    table, _ = tensors.pop(EMBEDDING), tensors.pop(HEAD)
    model = load(write_checkpoint(tmp_path, tensors | dict.fromkeys(stored, table), tie_word_embeddings=True))
    assert model.lm_head is None
    np.testing.assert_array_equal(model.token_table.embedding[...], table)


def test_a_stored_head_that_differs_wins_over_the_claim_of_a_tie(plain, tmp_path):
    with pytest.warns(UserWarning, match="stores a different one"):
        assert_same(load(write_checkpoint(tmp_path, tie_word_embeddings=True)), plain)


def test_stop_tokens_come_from_every_file(tmp_path):
    write_checkpoint(tmp_path, eos_token_id=7)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [5, 6]})
    assert load(tmp_path).stop_tokens == (5, 6, 7, END)


def test_a_mismatch_lists_every_key(tmp_path):
    tensors = random_tensors()
    del tensors[HEAD], tensors[QUERY]
    tensors |= {"score.weight": np.ones(3), "model.extra": np.ones(3), "model.norm.weight": np.ones(5, "f")}
    message = refusal(write_checkpoint(tmp_path, tensors))
    for part in (HEAD, "layers.1.self_attn.q_proj", "score.weight", "model.extra", "is [5] instead of [48]"):
        assert part in message


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_truncated_weights(kept, tmp_path):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    assert "model.safetensors is truncated or damaged" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\r\n", "Git LFS pointer"),
        ("tokenizer.json", b'{"version": "1.0", "tru', "truncated or damaged"),
        ("config.json", b'{"model_type": "llama",', "not valid JSON"),
        ("config.json", b"", "not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", b'{"a": "\xe9"}', "not UTF-8"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "a token id or a list"),
    ],
)
def test_a_damaged_file_is_named(file, contents, cause, tmp_path):
    (write_checkpoint(tmp_path) / file).write_bytes(contents)
    message = refusal(tmp_path)
    assert file in message and cause in message


def test_a_missing_shard_and_one_outside_the_folder(tmp_path):
    write_checkpoint(tmp_path, shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert "has no model-00002-of-00002.safetensors" in refusal(tmp_path)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {HEAD: "../other.safetensors"}})
    assert "outside the checkpoint" in refusal(tmp_path)


def test_pickles_are_not_read_and_code_is_not_run(plain, tmp_path):
    write_checkpoint(tmp_path, auto_map={"AutoModelForCausalLM": "modeling.Model"})
    (tmp_path / "modeling.py").write_text("raise SystemExit")
    assert_same(load(tmp_path), plain)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert "never read" in refusal(tmp_path)


def test_undeclared_quantisation(tmp_path):
    tensors = random_tensors() | {QUERY: np.ones((48, 48), np.int8)}
    assert "stored as I8" in refusal(write_checkpoint(tmp_path, tensors))


@pytest.mark.parametrize(
    ("file", "contents", "method"),
    [
        (
            "hf_quant_config.json",
            {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A8_AWQ"}},
            "W4A8_AWQ",
        ),
        ("quantize_config.json", {"bits": 3, "group_size": 128}, "3-bit GPTQ"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, "AWQ in the gemv layout"),
        ("quantization_config.json", {"quant_method": "exl3"}, "exl3"),
        ("quanto_qmap.json", {"lm_head": {"weights": "qint8"}}, "Quanto"),
    ],
)
def test_quantisation_declared_in_a_file_of_its_own(file, contents, method, tmp_path):
    write_json(write_checkpoint(tmp_path) / file, contents)
    for read in (load, load_abstract):
        with pytest.raises(CheckpointError, match=f"quantised with {method} .*{file}"):
            read(tmp_path)


def test_a_file_that_declares_no_quantisation(plain, tmp_path):
    nothing = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": None}}
    write_json(write_checkpoint(tmp_path) / "hf_quant_config.json", nothing)
    assert_same(load(tmp_path), plain)


def test_values_that_overflow_float16(tmp_path):
    tensors = random_tensors() | {QUERY: np.full((48, 48), 1e6, np.float32)}
    assert "too large for float16" in refusal(write_checkpoint(tmp_path, tensors), dtype="float16")


def test_a_model_too_big_is_refused_from_its_config_alone(tmp_path):
    write_json(tmp_path / "config.json", CONFIG | {"intermediate_size": 2**30, "hidden_size": 6144})
    assert "has room for" in refusal(tmp_path)


def test_wrong_arguments(tmp_path):
    assert "has no config.json" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "is a file" in refusal(write_checkpoint(tmp_path) / "model.safetensors")
    assert "neither a folder nor a hub name" in refusal("not/a/valid name")
    assert "empty" in refusal("")
    for dtype in ("int8", "fp16"):
        with pytest.raises(ValueError, match="dtype must be one of"):
            load(tmp_path, dtype)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_host_memory_stays_under_twice_the_largest_shard(tmp_path, run_python):
    sizes = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 6}
    big = write_checkpoint(tmp_path / "big", random_tensors(CONFIG | sizes), shards=5, **sizes)
    small = write_checkpoint(tmp_path / "small")
    assert_host_memory_is_bounded(big, small, run_python)


def assert_host_memory_is_bounded(big, small, run_python, devices=1):
    beyond_weights = run_python(f"""
        import re, jax
        from jax_mpk.models import load, memory

        jax.config.update("jax_num_cpu_devices", {devices})

        def resident(field):
            return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

        load({str(small)!r}, devices={devices})
        before = resident("VmRSS")
        model = load({str(big)!r}, devices={devices})
        weights = memory.size_in_bytes(model) if jax.default_backend() == "cpu" else 0
        print(resident("VmHWM") - before - weights)
    """)
    assert int(beyond_weights) < 2 * max(file.stat().st_size for file in big.glob("*.safetensors"))
