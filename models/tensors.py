"""The tensors in a checkpoint's safetensors files, read a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from .errors import CheckpointError, first_line
from .files import Files

_DTYPES = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_BLOCK_VALUES = 4 << 20
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Tensor(Protocol):
    """A stored tensor, or a rearrangement of some."""

    @property
    def key(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, dtype: np.dtype) -> np.ndarray: ...


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]
    format: str

    @property
    def dtype(self) -> np.dtype:
        if self.format not in _DTYPES:
            raise CheckpointError(
                f"{self.key} is stored as {self.format}, and quantised checkpoints are not supported: "
                "use a float32, float16 or bfloat16 checkpoint."
            )
        return np.dtype(_DTYPES[self.format])

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(1, _BLOCK_VALUES // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            # Reopened for each block: the pages of an open mapping count as this process's memory.
            with safe_open(self.path, "numpy") as file:
                block = file.get_slice(self.key)[rows]
            yield rows, block

    def read(self, dtype: np.dtype) -> np.ndarray:
        values = np.empty(self.shape, dtype)
        for rows, block in self.blocks():
            with np.errstate(over="ignore"):
                values[rows] = block
            if dtype == np.float16 != block.dtype and (np.isinf(values[rows]) & np.isfinite(block)).any():
                raise CheckpointError(f"{self.key} has values too large for float16: load it as bfloat16.")
        return values

    def equals(self, other: StoredTensor) -> bool:
        return self.shape == other.shape and all(
            ours.tobytes() == theirs.astype(self.dtype).tobytes()
            for (_, ours), (_, theirs) in zip(self.blocks(), other.blocks(), strict=True)
        )


def list_tensors(files: Files) -> dict[str, StoredTensor]:
    """Every stored tensor by its key. Reads only the files' headers, which shows any truncation."""
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(files):
        try:
            with safe_open(path, "numpy") as file:
                for key in file.offset_keys():
                    if key in tensors:
                        raise CheckpointError(f"{key} is stored twice, in {tensors[key].path} and {path}.")
                    view = file.get_slice(key)
                    tensors[key] = StoredTensor(path, key, tuple(view.get_shape()), view.get_dtype())
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path} is truncated or damaged ({first_line(error)}): delete it and download it again."
            ) from None
    return tensors


def _shards(files: Files) -> list[Path]:
    if single := files.find(_SINGLE):
        return [single]
    if not files.find(_INDEX):
        raise files.missing(
            _SINGLE,
            f" or {_INDEX}, and pickled weights such as pytorch_model.bin are never read: "
            "convert them to safetensors",
        )
    index = files.settings(_INDEX)
    names = list(index.section("weight_map").values.values())
    if not names or not all(isinstance(name, str) and name.endswith(".safetensors") for name in names):
        index.refuse("weight_map", "a map from tensors to .safetensors files")
    return [files.require(name) for name in sorted(set(names))]
