"""The tensors in a checkpoint's safetensors files, read a block at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError, first_line
from .files import Files
from .other_formats import ADAPTER_FILES, MERGE, recognise

FLOAT_FORMATS = ("F32", "F16", "BF16")
_DTYPES = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_DTYPES |= {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}
_DTYPES |= {"U8": jnp.uint8, "I8": jnp.int8, "I32": jnp.int32, "I64": jnp.int64}
_BLOCK_VALUES = 4 << 20
_ADAPTED = re.compile(r"\.(lora_[AB]|base_layer)\.")  # as a model is saved with its adapter unmerged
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
    offset: int  # of its first byte in the file
    is_optional: bool = False  # whether a model that has no place for it may pass it over

    @property
    def dtype(self) -> np.dtype:
        if self.format not in FLOAT_FORMATS:
            raise CheckpointError(
                f"{self.key} is stored as {self.format}, but config.json declares no quantisation that "
                "explains it: restore its quantization_config, or use the unquantised original."
            )
        return np.dtype(_DTYPES[self.format])

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        each = math.prod(self.shape[1:])
        step = max(1, _BLOCK_VALUES // each)
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            yield rows, self._read(start * each, (rows.stop - start, *self.shape[1:]))

    def read_as_stored(self) -> np.ndarray:
        return self._read(0, self.shape)

    def row(self, index: int) -> StoredTensor:
        """One expert's part of a stack."""
        offset = self.offset + index * math.prod(self.shape[1:]) * _bits(self.format) // 8
        return replace(self, key=f"{self.key}[{index}]", shape=self.shape[1:], offset=offset)

    def as_optional(self) -> StoredTensor:
        return replace(self, is_optional=True)

    def _read(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        # safetensors has no float8 for NumPy, and the pages that it maps count as this process's memory.
        dtype = np.dtype(_DTYPES[self.format])
        try:
            at, size = self.offset + first * dtype.itemsize, math.prod(shape) * dtype.itemsize
            return np.fromfile(self.path, np.uint8, size, offset=at).view(dtype).reshape(shape)
        except (OSError, ValueError) as error:
            raise _damaged(self.path, error) from None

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
    tensors = read_headers(_shards(files))
    if adapted := next(filter(_ADAPTED.search, tensors), None):
        raise CheckpointError(
            f"{files.name} holds a PEFT adapter among its weights (see {adapted}), which is not supported: "
            f"save the adapter alone with PEFT's save_pretrained(), or {MERGE}."
        )
    return tensors


def has_weights(files: Files) -> bool:
    """Whether a whole model lies there, as it may beside an adapter."""
    config = files.settings("config.json")
    if not config.values:
        return False
    if "transformers_weights" in config or any(map(files.find, (_INDEX, _SINGLE))):
        return True
    # Those that cannot be read must be refused, and not replaced by the base that the adapter names.
    return any(re.fullmatch(r"(pytorch_)?model(-.*)?\.(safetensors|bin)", path) for path in files.paths())


def read_headers(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                # The format allows no gaps, so each tensor ends where the next begins, or the file ends.
                offset, own = path.stat().st_size, {}
                for key in reversed(file.offset_keys()):
                    if key in tensors:
                        raise CheckpointError(f"{key} is stored twice, in {tensors[key].path} and {path}.")
                    view = file.get_slice(key)
                    shape, format = tuple(view.get_shape()), view.get_dtype()
                    offset -= math.prod(shape) * _bits(format) // 8
                    own[key] = StoredTensor(path, key, shape, format, offset)
                tensors |= reversed(own.items())
        except (SafetensorError, OSError) as error:
            raise _damaged(path, error) from None
    return tensors


def _bits(format: str) -> int:
    """The first number in its name, as in F8_E4M3. BOOL has none."""
    number = re.search(r"\d+", format)
    return int(number[0]) if number else 8


def _damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated or damaged ({first_line(error)}): delete it and download it again."
    )


def _shards(files: Files) -> list[Path]:
    config = files.settings("config.json")
    own = config.values.get("transformers_weights")  # a file to read in place of the usual ones
    if own is not None and not str(own).endswith((".safetensors", ".safetensors.index.json")):
        config.refuse("transformers_weights", "the name of a .safetensors file, or of their index")
    file = own or next((file for file in (_SINGLE, _INDEX) if files.find(file)), None)
    if file is None:
        raise _no_weights(files)
    path = files.require(file)
    if not file.endswith(".json"):
        return [path]
    index = files.settings(file)
    names = list(index.section("weight_map").values.values())
    if not names or not all(isinstance(name, str) and name.endswith(".safetensors") for name in names):
        index.refuse("weight_map", "a map from tensors to .safetensors files")
    return [files.require(name) for name in sorted(set(names))]


def _no_weights(files: Files) -> CheckpointError:
    others = [path for path in files.paths() if path.endswith(".safetensors") and "/" not in path]
    others = [path for path in others if path not in ADAPTER_FILES]
    if not others or recognise(others):
        files.refuse_other_formats()
        return files.missing(_SINGLE, f" or {_INDEX}: download its weights too")
    cure = f"restore the index of {others[0]}" if "-of-" in others[0] else f"rename {others[0]} to {_SINGLE}"
    return files.missing(_SINGLE, f" or {_INDEX}: {cure}")
