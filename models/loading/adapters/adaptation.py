"""Matches an adapter's tensors to its base model, and makes the changes that they stand for."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

from flax import nnx

from ...cuts import sharding_of, shards_inputs
from ...decoder import Config, Decoder
from ...errors import CheckpointError
from ...layers import Linear, LoRA
from ..matching import HEAD
from ..other_formats import MERGE
from ..parameters import embedding_name, wanted_parameters
from ..tensors import StoredTensor, Tensor
from .sources import Adapter
from .tensors import FACTORS, TOKENS, Factor, Key, WithRows, require_floats

_MOST_NAMED = 3  # of the keys with one fault
_CURES = {
    "wrong shape": "give the base that it was trained on, and the config that was saved with it",
    "unexpected": f"give the base that it was trained on, or {MERGE}",
    "not targeted by its config": "restore target_modules, or delete those tensors",
    "missing": "give the base that it was trained on, or take what it lacks out of its config",
}


class Adaptation:
    """It needs only the base's shapes, so it refuses a misfit before the base's weights are downloaded.

    A weight is named as in the base's checkpoint, less its prefix: layers.0.mlp.up_proj.weight.
    """

    def __init__(self, adapter: Adapter, model: Decoder) -> None:
        self._name, self._lora = adapter.name, adapter.config
        wanted = wanted_parameters(model)
        self._embedding = embedding_name(model, wanted)
        self._shapes = {name: want.stored_shape for name, want in wanted.items()}
        self._shapes.setdefault(HEAD, self._shapes[self._embedding])
        self._modules = {HEAD: model.head} | {
            name: want.module for name, want in wanted.items() if name.endswith(".weight")
        }
        self._factors: dict[str, dict[str, Factor]] = defaultdict(dict)
        self._replaced: dict[str, StoredTensor] = {}  # in place, so that a tied head follows
        self._copies: dict[str, StoredTensor] = {}
        self._rows: dict[str, tuple[tuple[int, ...], StoredTensor]] = {}
        self._faults: dict[str, list[str]] = {fault: [] for fault in _CURES}

        stored = self._for_text(adapter.tensors(), model)
        self._vocabulary = self._resize(stored, model.config.tied)
        for key, tensor in stored:
            self._take(key, tensor)
        self._find_missing([key for key, _ in stored])
        self._refuse_faults()

    def config(self, base: Config) -> Config:
        """A tied head gets a matrix of its own once it differs from the embedding."""
        return replace(base, vocabulary=self._vocabulary, tied=base.tied and self._keeps_tie())

    def attach(self, model: Decoder) -> None:
        """Gives the abstract model of that config its factors."""
        wanted = wanted_parameters(model)
        modules = [wanted[name].module for name in self._factors]

        def made(module: Any, factors: dict[str, Factor]) -> LoRA:
            (inputs, rank), (_, outputs) = factors["lora_a"].shape, factors["lora_b"].shape
            if isinstance(module, Linear):
                spec = module.shard_spec
                specs = (spec, None) if shards_inputs(spec) else (None, spec)
            else:
                sharding = sharding_of(module.embedding)
                specs = sharding.spec if sharding else None, None
            return LoRA(inputs, rank, outputs, model.dtype, "bias" in factors, *specs)

        adapters = nnx.eval_shape(lambda: list(map(made, modules, self._factors.values())))
        for module, adapter in zip(modules, adapters, strict=True):
            module.adapter = nnx.data(adapter)  # type: ignore[attr-defined]

    def tensors(self, base: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """The base's tensors, with the adapter's in their place or beside them."""
        named, rows, tables = stored | self._replaced, dict(self._rows), (self._embedding, HEAD)
        if base.tied:
            found = [own[name] for own in (self._replaced, stored) for name in tables if name in own]
            named |= {name: self._replaced.get(name, found[0]) for name in tables if found}
            if self._embedding in rows:
                rows.setdefault(HEAD, rows[self._embedding])
        named |= {name: WithRows(named[name], *own) for name, own in rows.items() if name in named}
        named |= self._copies
        for name, factors in self._factors.items():
            named |= {f"{name.removesuffix('weight')}adapter.{role}": own for role, own in factors.items()}
        return named

    def _keeps_tie(self) -> bool:
        if {self._embedding, HEAD} & self._factors.keys() or HEAD in self._rows:
            return False
        table, head = (self._copies.get(name) or self._replaced.get(name) for name in (self._embedding, HEAD))
        if table and head:
            return table.equals(head)
        return not {self._embedding, HEAD} & self._copies.keys()

    def _for_text(self, stored: dict[str, StoredTensor], model: Decoder) -> list[tuple[Key, StoredTensor]]:
        used = {key: tensor for key, tensor in stored.items() if not re.search(model.unused_tensors, key)}
        # Experts' stacks would be rearranged as if they were the base's, so they are left as they are.
        experts = {key: tensor for key, tensor in used.items() if ".experts." in key}
        used = model.arrange({key: used[key] for key in used if key not in experts}, model.config) | experts
        if not used:
            raise CheckpointError(
                f"{self._name} has no tensors for a text model: save it again from the trained model."
            )
        if passed := sorted(stored.keys() - {tensor.key for tensor in used.values()}):
            warnings.warn(
                f"{self._name} also adapts parts that generating text does not use, such as a vision tower. "
                f"These are passed over: {_some(passed)}.",
                stacklevel=4,
            )
        return [(Key.parse(key), tensor) for key, tensor in used.items()]

    def _resize(self, stored: list[tuple[Key, StoredTensor]], is_tied: bool) -> int:
        """An adapter that was trained with more tokens holds the tables whole."""
        tables, (rows, width) = (self._embedding, HEAD), self._shapes[self._embedding]
        saved = {name: own.shape for key, own in stored if (name := f"{key.name}.{key.leaf}") in tables}
        resized = next((shape[0] for shape in saved.values() if shape[1:] == (width,) and shape[0]), rows)
        if resized != rows and not is_tied and len(saved) == 1:
            (lacking,) = {*tables} - {*saved}
            raise CheckpointError(
                f"{self._name} was trained with {resized:,} tokens, where its base has {rows:,}, but lacks "
                f"{lacking}: list both tables in modules_to_save, or give a base that was saved resized."
            )
        self._shapes |= dict.fromkeys(tables, (resized, width))
        return resized

    def _take(self, key: Key, tensor: StoredTensor) -> None:
        name = f"{key.name}.{'weight' if key.leaf in (*FACTORS, TOKENS) else key.leaf}"
        if ".experts." in name:
            raise CheckpointError(
                f"{self._name} adapts experts (see {tensor.key}), which is not supported: {MERGE}."
            )
        require_floats(tensor)
        shape = self._expected_shape(key, name)
        if shape is None:
            self._faults["unexpected"].append(tensor.key)
        elif tensor.shape != shape:
            self._faults["wrong shape"].append(f"{tensor.key} is {[*tensor.shape]} instead of {[*shape]}")
        elif key.leaf == TOKENS:
            self._rows[name] = self._lora.trained_tokens(key.module), tensor
        elif key.leaf in FACTORS:
            role = FACTORS[key.leaf]
            if self._lora.targets(key.module) is False and not (self._lora.keeps_tie and name == HEAD):
                self._faults["not targeted by its config"].append(tensor.key)
            elif role in self._factors[name]:
                self._faults["unexpected"].append(tensor.key)
            self._factors[name][role] = Factor(tensor, role, self._lora.scale(key.module))
        else:
            is_copy = self._lora.copies(key.module) or (self._lora.keeps_tie and name == HEAD)
            is_copy = "modules_to_save" in key.within or (is_copy and not key.within)
            (self._copies if is_copy else self._replaced)[name] = tensor

    def _expected_shape(self, key: Key, name: str) -> tuple[int, ...] | None:
        if key.leaf not in (*FACTORS, TOKENS):
            return self._shapes.get(name)
        if not self._is_matrix(name):
            return None
        module, rank, (outputs, inputs) = self._modules[name], self._lora.rank(key.module), self._shapes[name]
        is_table = name == self._embedding or (name != HEAD and isinstance(module, nnx.Embed))
        if key.leaf == TOKENS:
            tokens = self._lora.trained_tokens(key.module)
            fits = (is_table or name == HEAD) and tokens and min(tokens) >= 0 and max(tokens) < outputs
            return (len(tokens), inputs) if fits else None
        if is_table:
            return {"lora_embedding_A": (rank, outputs), "lora_embedding_B": (inputs, rank)}.get(key.leaf)
        if name != HEAD and isinstance(module, Linear):  # which GPT-2 stores transposed
            outputs, inputs = module.shape
        bias = {"lora_B.bias": (outputs,)} if self._lora.has_bias else {}
        return {"lora_A.weight": (rank, inputs), "lora_B.weight": (outputs, rank), **bias}.get(key.leaf)

    def _is_matrix(self, name: str) -> bool:
        return isinstance(self._modules.get(name), Linear | nnx.Embed) and len(self._shapes[name]) == 2

    def _find_missing(self, keys: list[Key]) -> None:
        """An adapter for a shallower model of the same width shows only by what it lacks."""
        prefix = next((key.prefix for key in keys if f"{key.name}.weight" != HEAD), "")
        roles = ["lora_a", "lora_b", *["bias"] * self._lora.has_bias]
        for name in filter(self._is_matrix, self._modules):
            module = ("" if name == HEAD else prefix) + name.removesuffix(".weight")
            is_expected = name in self._factors or self._lora.targets(module)
            if is_expected and len(self._factors.get(name, ())) < len(roles):
                self._faults["missing"].append(f"the factors of {module}")
        for name in self._modules:
            if name not in self._copies and self._lora.copies(("" if name == HEAD else prefix) + name):
                self._faults["missing"].append(name)
        if self._lora.trains_tokens and not self._rows:
            self._faults["missing"].append(TOKENS)

    def _refuse_faults(self) -> None:
        # The first kind explains the others: a factor of the wrong shape is also missing.
        for fault, keys in self._faults.items():
            if keys:
                raise CheckpointError(
                    f"The adapter {self._name} does not fit the model ({fault}: {_some(keys)}): "
                    f"{_CURES[fault]}."
                )


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _MOST_NAMED:,} more" if len(keys) > _MOST_NAMED else ""
    return ", ".join(keys[:_MOST_NAMED]) + more
