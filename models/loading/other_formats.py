"""Recognises what is not a Hugging Face checkpoint in safetensors, to say what it is and what to do."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from ..errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS, ADAPTER_PICKLE = "adapter_model.safetensors", "adapter_model.bin"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_PICKLE, "adapters.safetensors")
MERGE = "merge it into its base model with PEFT's merge_and_unload(), and save that to a new folder"
_ORIGINAL = "use the model that it was converted from, in safetensors"
_CONVERT = "convert it to a Hugging Face checkpoint, with config.json and model.safetensors"


class OtherFormat(NamedTuple):
    what: str
    cure: str
    patterns: tuple[str, ...]  # for the names of its files, in lower case

    def refusal(self, name: str, evidence: str) -> CheckpointError:
        return CheckpointError(f"{name} is {self.what} ({evidence}), which is not supported: {self.cure}.")


GGUF = OtherFormat("a GGUF model", f"{_ORIGINAL}, or a copy in AWQ or GPTQ", ("*.gguf", "*.llamafile"))
# The first that fits is named, so those with a telling file come before those with a common suffix.
_FORMATS = (
    OtherFormat("a part or a parent of an adapter's folder", "give that folder instead", ADAPTER_FILES),
    GGUF,
    OtherFormat(
        "an Orbax checkpoint",
        f"{_CONVERT}, or restore your own model with Orbax and compile its step with megakernel",
        ("_checkpoint_metadata", "_metadata", "_sharding", "manifest.ocdbt", "ocdbt.process_*", ".zarray"),
    ),
    OtherFormat(
        "a checkpoint in Meta's or Mistral's own layout",
        "use its Hugging Face version, with config.json and model.safetensors",
        ("consolidated*.pth", "consolidated*.safetensors"),
    ),
    OtherFormat("an ONNX model", _ORIGINAL, ("*.onnx",)),
    OtherFormat("an OpenVINO model", _ORIGINAL, ("openvino_model.*",)),
    OtherFormat("a TensorRT engine", _ORIGINAL, ("*.engine",)),
    OtherFormat("a Core ML model", _ORIGINAL, ("*.mlpackage", "*.mlmodelc", "*.mlmodel")),
    OtherFormat("a LiteRT model", _ORIGINAL, ("*.tflite", "*.litertlm", "*.task")),
    OtherFormat("an MLC model", _ORIGINAL, ("mlc-chat-config.json",)),
    OtherFormat("a GGML model", _ORIGINAL, ("*ggml*.bin",)),
    OtherFormat("a NeMo checkpoint", _CONVERT, ("*.nemo",)),
    OtherFormat("a PyTorch distributed checkpoint", _CONVERT, ("*.distcp",)),
    OtherFormat(
        "a model in pickles",
        "they can run code and are never read, so convert them to safetensors",
        ("*model*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl"),
    ),
    OtherFormat("a Flax checkpoint in msgpack", _CONVERT, ("*.msgpack",)),
    OtherFormat("a Keras or TensorFlow model", _CONVERT, ("*.h5", "*.keras", "saved_model.pb")),
    OtherFormat("a model in NumPy's archives", _CONVERT, ("*.npz",)),
)


def recognise(paths: Collection[str]) -> tuple[OtherFormat, str] | None:
    """The format that these paths within a checkpoint show, and the shallowest path that shows it."""
    found = [
        (path.count("/"), rank, path)
        for path in paths
        for rank, format in enumerate(_FORMATS)
        if any(fnmatchcase(PurePosixPath(path).name.lower(), pattern) for pattern in format.patterns)
    ]
    if not found:
        return None
    _, rank, path = min(found)
    return _FORMATS[rank], path
