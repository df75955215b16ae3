"""Models in other formats, are named as what they are."""

import numpy as np
import pytest
from test_checkpoints import QUERY, assert_same, refusal
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint, write_json

from jax_mpk.models import CheckpointError, load, load_abstract


def holding(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("{}")
    return folder


@pytest.mark.parametrize("file", ["adapters.safetensors", "adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapters_weights_without_its_config(file, tmp_path):
    holding(write_checkpoint(tmp_path), file)
    for read in (load, load_abstract):
        with pytest.raises(CheckpointError, match=f"has no adapter_config.json for its {file}"):
            read(tmp_path)


def test_an_adapter_among_the_weights(tmp_path):
    tensors = random_tensors() | {QUERY.replace("weight", "lora_A.default.weight"): np.ones((2, 48), "f")}
    assert "holds a PEFT adapter" in refusal(write_checkpoint(tmp_path, tensors))


def test_what_else_lies_beside_a_whole_checkpoint_is_passed_over(tmp_path):
    full = holding(
        write_checkpoint(tmp_path / "full"), "q4.gguf", "optimizer.pt", "step-5/adapter_config.json"
    )
    assert_same(load(full), load(write_checkpoint(tmp_path / "plain")))


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["step-5/adapter_config.json", "step-5/optimizer.pt"], "parent of an adapter's folder"),
        (["Tiny-Q4_K_M.GGUF"], "a GGUF model"),
        (["Q8_0/tiny-00001-of-00002.gguf"], "a GGUF model"),
        (["_METADATA", "manifest.ocdbt"], "an Orbax checkpoint"),
        (["100/default/_METADATA"], "an Orbax checkpoint"),
        (["params.json", "consolidated.safetensors"], "Mistral's own layout"),
        (["params.json", "consolidated.00.pth"], "Meta's"),
        (["onnx/model.onnx"], "an ONNX model"),
        (["pytorch_model-00001-of-00002.bin", "flax_model.msgpack"], "in pickles"),
        (["flax_model.msgpack"], "a Flax checkpoint"),
        (["model.weights.h5"], "a Keras or TensorFlow model"),
    ],
)
def test_a_folder_in_another_format(paths, cause, has_config, tmp_path):
    if has_config:
        write_json(tmp_path / "config.json", CONFIG)
    assert cause in refusal(holding(tmp_path, *paths))


def test_a_file_in_another_format(tmp_path):
    (tmp_path / "sha256-00").write_bytes(b"GGUF\3\0\0\0")
    assert "a GGUF model" in refusal(tmp_path / "sha256-00")
    assert "an ONNX model" in refusal(holding(tmp_path, "model.onnx") / "model.onnx")


def test_a_checkpoint_that_is_incomplete_or_further_down(tmp_path):
    folder = holding(write_checkpoint(tmp_path / "run", shards=2), "optimizer.pt")
    assert "give that file's folder instead" in refusal(tmp_path)
    (folder / "model.safetensors.index.json").unlink()
    assert "restore the index of model-00001-of-00002.safetensors" in refusal(folder)
    (folder / "config.json").unlink()
    assert "has no config.json" in refusal(folder)


def test_weights_under_another_name(tmp_path):
    plain, folder = load(write_checkpoint(tmp_path)), tmp_path
    own = (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    assert "rename tuned.safetensors to model.safetensors" in refusal(folder)
    stale = {key: 2 * value for key, value in random_tensors().items()}
    assert_same(load(write_checkpoint(folder, stale, transformers_weights=own.name)), plain)
