"""Finds an adapter's files, and those of its base model."""

from __future__ import annotations

import os
from pathlib import Path

from ...errors import CheckpointError
from ...settings import Settings
from ..files import Files
from ..other_formats import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_PICKLE, ADAPTER_WEIGHTS
from ..tensors import StoredTensor, has_weights, read_headers
from .config import LoraConfig

_GIVE_BASE = "give the base as the model, and this as its adapter"


class Adapter:
    def __init__(self, files: Files) -> None:
        if files.find(ADAPTER_CONFIG) is None:
            raise _no_config(files)
        self.files, self.name = files, files.name
        self._settings = Settings(files.settings(ADAPTER_CONFIG).values, f"{ADAPTER_CONFIG} of {files.name}")
        self.config = LoraConfig(self._settings)

    def tensors(self) -> dict[str, StoredTensor]:
        if path := self.files.find(ADAPTER_WEIGHTS, required=True):
            return read_headers([path])
        if ADAPTER_PICKLE in self.files.paths():
            raise CheckpointError(
                f"{self.name} keeps its adapter in a pickle ({ADAPTER_PICKLE}), which can run code and is "
                "never read: save it again with PEFT's save_pretrained(safe_serialization=True)."
            )
        raise self.files.missing(ADAPTER_WEIGHTS, ": download the adapter's weights too")

    def named_base(self) -> Files:
        name, revision = map(self._settings.values.get, ("base_model_name_or_path", "revision"))
        if not name or not isinstance(name, str):
            raise CheckpointError(f"{self._settings.source} names no base model: {_GIVE_BASE}.")
        try:
            base = Files(name, str(revision) if revision and not os.path.isdir(name) else None)
            if _holds_adapter(base):
                raise CheckpointError("it holds an adapter itself")
            base.config()
        except CheckpointError as error:
            raise CheckpointError(
                f"{self.name} is an adapter for {name}, which cannot be loaded ({str(error).rstrip('.')}): "
                f"if it lies elsewhere, {_GIVE_BASE}."
            ) from None
        return base

    def over(self, base: Files) -> Files:
        """The files for the tokenizer and for generation: the adapter's where it has them."""
        return _Overlay(self.files, base)


class _Overlay(Files):
    def __init__(self, own: Files, base: Files) -> None:
        self.name, self._own, self._base = own.name, own, base
        self._has_tokenizer = own.find("tokenizer_config.json") is not None

    def find(self, file: str, *, required: bool = False) -> Path | None:
        if file != "config.json" and (path := self._own.find(file)):
            return path
        # The base's template or special tokens would win over those inside a saved tokenizer_config.json.
        is_shared = file in ("config.json", "generation_config.json", "tokenizer.json")
        return self._base.find(file) if is_shared or not self._has_tokenizer else None


def find_sources(
    name_or_folder: str | os.PathLike[str], revision: str | None, adapter: str | os.PathLike[str] | None
) -> tuple[Files, Adapter | None]:
    """The base's files, and the adapter: the one given, or else one that the model's own files hold."""
    files = Files(name_or_folder, revision)
    is_given = adapter is not None and os.fspath(adapter) != files.name
    given = Adapter(Files(adapter, what="adapter")) if adapter is not None and is_given else None
    if given and not _holds_adapter(files):
        return files, given
    if adapter is None and not _holds_adapter(files):
        return files, None
    own = Adapter(files)
    if given and not given.files.require(ADAPTER_CONFIG).samefile(files.require(ADAPTER_CONFIG)):
        raise CheckpointError(
            f"{files.name} holds an adapter of its own, and a model takes one: "
            f"give a base without {ADAPTER_CONFIG}, or combine the two with PEFT's add_weighted_adapter()."
        )
    return files if has_weights(files) else own.named_base(), own


def _holds_adapter(files: Files) -> bool:
    # transformers finds an adapter by its config, so that is all that the hub is asked for.
    return any(map(files.has_locally, ADAPTER_FILES)) or files.find(ADAPTER_CONFIG) is not None


def _no_config(files: Files) -> CheckpointError:
    if deeper := [path for path in files.paths() if path.endswith(f"/{ADAPTER_CONFIG}")]:
        return files.missing(ADAPTER_CONFIG, f", but holds {deeper[0]}: give that file's folder instead")
    if stray := next(filter(files.has_locally, ADAPTER_FILES), None):
        return files.missing(ADAPTER_CONFIG, f" for its {stray}: restore the one, or remove the other")
    return files.missing(ADAPTER_CONFIG, ", so it is no PEFT adapter")
