"""What each of an adapter's tensors is for, by its key, and the form in which a model takes it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...errors import CheckpointError
from ..tensors import FLOAT_FORMATS, StoredTensor, Tensor

# What each factor is called in the model. A table's have other keys, but shapes like a matrix's.
FACTORS = {
    "lora_A.weight": "lora_a",
    "lora_B.weight": "lora_b",
    "lora_B.bias": "bias",
    "lora_embedding_A": "lora_a",
    "lora_embedding_B": "lora_b",
}
_RANK_MULTIPLE = 16  # a tensor core's block: narrower factors are read and multiplied slowly
TOKENS = "trainable_tokens_delta"
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)"
    r"(?P<within>(?:\.(?:token_adapter|base_layer|original_module|modules_to_save))*)"
    rf"\.(?P<leaf>{'|'.join(map(re.escape, FACTORS))}|[^.]+)",
    re.DOTALL,
)
_WRAPPERS = re.compile(r"^((model|language_model|transformer|backbone|_orig_mod)\.)*")


class Key(NamedTuple):
    """base_model.model.model.embed_tokens.base_layer.weight has the module model.embed_tokens."""

    module: str
    within: str  # the wrappers that PEFT put around the module
    leaf: str

    @staticmethod
    def parse(key: str) -> Key:
        found = _KEY.fullmatch(key)
        return Key(*found.groups()) if found else Key("", "", key)

    @property
    def name(self) -> str:
        """The module's name in our model."""
        return _WRAPPERS.sub("", self.module).replace(".block_sparse_moe.", ".mlp.")

    @property
    def prefix(self) -> str:
        return self.module.removesuffix(_WRAPPERS.sub("", self.module))


def require_floats(tensor: StoredTensor) -> None:
    if tensor.format not in FLOAT_FORMATS:
        raise CheckpointError(
            f"{tensor.key} is stored as {tensor.format}: save the adapter in float32, float16 or bfloat16."
        )


@dataclass(frozen=True)
class Factor:
    """PEFT's [out, in] as [in, out], with zeros to pad its rank. B is scaled before it is rounded."""

    stored: StoredTensor
    role: str
    scale: float
    dtype = np.dtype(np.float32)

    @property
    def key(self) -> str:
        return self.stored.key

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            size + more for size, (_, more) in zip(self.stored.shape[::-1], self._padding, strict=True)
        )

    @property
    def _padding(self) -> list[tuple[int, int]]:
        rank_axis = {"lora_a": 1, "lora_b": 0}.get(self.role)
        return [
            (0, -size % _RANK_MULTIPLE * (axis == rank_axis))
            for axis, size in enumerate(self.stored.shape[::-1])
        ]

    def read(self, dtype: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = self.stored.read(self.dtype).T * (1 if self.role == "lora_a" else self.scale)
            values = np.ascontiguousarray(np.pad(scaled, self._padding), dtype)
        if not np.isfinite(values).all():
            cure = "load it as bfloat16, or " if dtype == np.float16 else ""
            raise CheckpointError(
                f"{self.key} is not finite in {dtype.name}: {cure}use one saved before its training diverged."
            )
        return values


@dataclass(frozen=True)
class WithRows:
    """A table in which some tokens' rows are replaced."""

    table: Tensor
    tokens: tuple[int, ...]
    rows: StoredTensor

    @property
    def key(self) -> str:
        return self.table.key

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype if self.table.dtype == self.rows.dtype else np.dtype(np.float32)

    def read(self, dtype: np.dtype) -> np.ndarray:
        values = np.require(self.table.read(dtype), requirements="W")
        values[list(self.tokens)] = self.rows.read(dtype)
        return values
