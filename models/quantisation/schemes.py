"""Which of a checkpoint's matrices are quantised, and how."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..errors import CheckpointError
from ..loading.tensors import StoredTensor, Tensor
from .formats import Quantised
from .layouts import Mismatch, Stacked, StoredLayout, read_matrix

HEAD = "lm_head"
_MOST_REPEATS, _MOST_CHOICES = 5, 8  # in one pattern
_NOTHING = "(?!)"
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.", "transformer.")
# Activations stay in the model's dtype, so their scales go unused. The KV cache's are read apart.
_UNUSED = re.compile(
    r"[._](input|output|activation)_(global_)?(scale|zero_point)(_ub)?$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$|_proj\.[kv]_bias$|_quantizer\._amax$"
)


class Storage(NamedTuple):
    layout: type[StoredLayout]
    format: Quantised


@dataclass(frozen=True)
class Listed:
    """The modules with these very names, and those inside them. There may be one for each expert's matrix."""

    names: frozenset[str]

    def match(self, module: str) -> bool:
        return not self.names.isdisjoint(accumulate(module.split("."), "{}.{}".format))


class Rule(NamedTuple):
    modules: re.Pattern[str] | Listed  # matches the start of their names
    storage: Storage | None  # None if they were left as they were


@dataclass(frozen=True)
class Scheme:
    """What a checkpoint declares. The first rule that matches a module decides."""

    name: str
    source: str
    rules: tuple[Rule, ...]
    has_fp8_kv_scales: bool = False  # it was calibrated for an FP8 KV cache

    def expected(self, module: str, inputs: int) -> Quantised | None:
        """The format of a module that is named without its checkpoint's prefix, before any file is read."""
        names = [module] if module == HEAD else [prefix + module for prefix in _PREFIXES]
        if ".experts." in module:
            fused = [re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", name) for name in names]
            names += [name.replace(".experts.", ".experts.0.") for name in names] + fused
        storage = next((rule.storage for rule in self.rules if any(map(rule.modules.match, names))), None)
        return storage and storage.format.evened(inputs)

    def gather(self, stored: Mapping[str, StoredTensor], unused: str = _NOTHING) -> dict[str, Tensor]:
        """The tensors, with each quantised matrix as one, under the key that it would have unquantised.

        The files say which matrices those are. Each must be stored in one of the declared ways, unless
        it matches `unused`, as a vision tower's do.
        """
        storages = list(dict.fromkeys(rule.storage for rule in self.rules if rule.storage))
        found = [matrix for key in stored if (matrix := self._matrix(key, stored, storages, unused))]
        if storages and not found:
            raise CheckpointError(
                f"{self.source} declares {self.name} weights, but no matrix is stored that way."
            )
        taken = {key for matrix in found for key in matrix.keys}
        tensors: dict[str, Tensor] = {
            key: tensor for key, tensor in stored.items() if key not in taken and not _UNUSED.search(key)
        }
        for matrix in found:
            for name, tensor in matrix.tensors().items():
                if tensors.setdefault(name, tensor) is not tensor:
                    raise CheckpointError(f"The checkpoint holds {name} twice, quantised and not.")
            # AutoGPTQ saves a bias of zeros for a layer that has none.
            bias = stored.get(matrix.name.removesuffix(".weight") + ".bias")
            if bias and not bias.read(bias.dtype).any():
                tensors[bias.key] = bias.as_optional()
        return tensors

    def _matrix(
        self, key: str, stored: Mapping[str, StoredTensor], storages: list[Storage], unused: str
    ) -> StoredLayout | Stacked | None:
        mismatches = []
        for layout, format in storages:
            if (stem := layout.stem_of(key, stored)) is not None:
                try:
                    return read_matrix(layout, stored, stem, format)
                except Mismatch as mismatch:
                    mismatches.append(mismatch)
        if mismatches and not re.search(unused, key):
            closest = max(mismatches, key=lambda mismatch: mismatch.matched)
            raise CheckpointError(
                f"The weights are not the {self.name} that {self.source} declares: {closest}."
            )
        return None


def named(name: str) -> re.Pattern[str]:
    """For the modules that have this between dots in their names, or at an end. It may have wildcards."""
    globs = (f"{before}{name.strip('.')}{after}" for before in ("", "*.") for after in ("", ".*"))
    return re.compile("|".join(map(fnmatch.translate, globs)))


def matching(pattern: str, source: str) -> re.Pattern[str]:
    """For a checkpoint's regular expression. One that could take for ever to try is refused."""
    repeats, choices = (sum(map(pattern.count, marks)) for marks in ("*+{", "?("))
    if repeats > _MOST_REPEATS or choices > _MOST_CHOICES or re.search(r"\)[*+{]", pattern):
        raise CheckpointError(
            f"{source} has the pattern {pattern[:80]!r}, which repeats too much to be tried."
        )
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"{source} has the pattern {pattern[:80]!r}, which is not valid ({error})."
        ) from None
