"""The folder that a draft is trained into. Until the end it also holds all that is needed to resume."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

_UNFINISHED = "unfinished-training"  # a folder that has this one is ours


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self._own = path, path / _UNFINISHED

    @staticmethod
    @contextlib.contextmanager
    def claimed(out: str | os.PathLike[str], settings: Mapping[str, Any]) -> Iterator[Folder]:
        """Takes a new or empty folder, or one whose training began with the same settings."""
        folder = Folder(free_path(out))
        folder._own.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder._own, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"A draft is being trained into {folder.path} already.") from None
            earlier = folder.read("settings")
            if earlier is None:
                folder.write("settings", {}, settings)
            elif changed := [name for name, value in settings.items() if earlier[1].get(name) != value]:
                raise ValueError(
                    f"{folder.path} holds a training that differs in its {' and '.join(changed)}: "
                    "resume it as it began, or give another folder."
                )
            yield folder
        finally:
            os.close(lock)

    def write(self, name: str, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any]) -> None:
        self._replace(self._own / f"{name}.safetensors", save(dict(arrays), {"notes": json.dumps(notes)}))

    def read(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        if not (path := self._own / f"{name}.safetensors").exists():
            return None
        try:
            with safe_open(path, "numpy") as file:
                return {key: file.get_tensor(key) for key in file.offset_keys()}, json.loads(
                    file.metadata()["notes"]
                )
        except SafetensorError:
            raise ValueError(f"{path} is damaged: delete it to do that part again.") from None

    def discard(self, name: str) -> None:
        (self._own / f"{name}.safetensors").unlink(missing_ok=True)

    def publish(self, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
        self._replace(self.path / "model.safetensors", save(dict(tensors), {"format": "pt"}))
        self._replace(self.path / "config.json", f"{json.dumps(config, indent=2)}\n".encode())

    def finish(self) -> None:
        shutil.rmtree(self._own)

    def _replace(self, path: Path, data: bytes) -> None:
        with open(partial := self._own / "partial", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def free_path(out: str | os.PathLike[str]) -> Path:
    """Raises ValueError unless a draft may be trained into it."""
    if not os.fspath(out):
        raise ValueError("The name of the draft's folder is empty.")
    path = Path(out).expanduser()
    if path.exists() and not (path.is_dir() and ((path / _UNFINISHED).is_dir() or not any(path.iterdir()))):
        raise ValueError(
            f"{path} exists, and is neither an empty folder nor an unfinished training: give another."
        )
    return path
