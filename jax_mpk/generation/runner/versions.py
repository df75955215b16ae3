"""An engine's models as they were at one moment, and a cheap way to tell that they have changed since."""

from __future__ import annotations

import gc
import operator
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np

from jax_mpk.models.drafts import Draft
from jax_mpk.models.parallel import Devices

from ..served import Served, weights_of
from ..speculation.serving import for_serving
from ..step import Weights
from .adapter import ModelAdapter, adapter_of
from .placement import placed


@dataclass(frozen=True, eq=False)
class Version:
    """Of the model, and of its draft if it has one. JAX's arrays never change, so none is copied."""

    adapters: tuple[ModelAdapter, ...]
    weights: list[Weights]

    @property
    def is_deleted(self) -> bool:
        return any(weight.is_deleted() for own in self.weights for weight in own)

    def placed(self, device: Any) -> list[Weights]:
        """Where the programs want them. A draft on one device is copied to each, which all propose alike."""
        if (devices := Devices(self.adapters[0].devices)).count == 1:
            return [placed(own, device) for own in self.weights]
        return jax.device_put(self.weights, [devices.shardings(each.weight_specs) for each in self.adapters])


def deleted_weights() -> RuntimeError:
    return RuntimeError(
        "The weights that this request was submitted with have been donated or deleted: "
        "let requests end before donating them, and update the model before submitting more."
    )


class Versions:
    """Flattening a large NNX model takes milliseconds, so it is done only after something in it was set."""

    def __init__(self, models: Sequence[Served], kv_cache_dtype: str | None) -> None:
        self._models, self._lock = list(models), threading.Lock()
        self._adapter_of = partial(adapter_of, kv_cache_dtype=kv_cache_dtype)
        self.forget()

    def forget(self) -> None:
        """Lets go of all weights."""
        with self._lock:
            self._latest: Version | None = None
            self._leaves: list[Any] = []
            self._writable: list[tuple[np.ndarray, jax.Array]] = []  # each with its copy on the device
            self._contents: _Contents | None = None

    def replace_model(self, model: Served) -> None:
        with self._lock:
            self._models[0], self._contents = model, None

    def current(self) -> Version:
        """The same object for as long as the models are the same."""
        with self._lock:
            if any(own.astype(copy.dtype).tobytes() != copy.tobytes() for own, copy in self._writable):
                self._latest = None
            if not (self._latest and self._contents and self._contents.are_unchanged()):
                contents = _Contents(self._models)  # first, so that a change meanwhile is seen next time
                self._latest = self._flatten()
                self._contents = contents if contents.include(jax.tree.leaves(self._models)) else None
            return self._latest

    def _flatten(self) -> Version:
        model, *drafts = self._models
        if drafts and isinstance(drafts[0], Draft):
            for each in self._models:
                weights_of(each, jax.tree.leaves(each))  # which refuses one that has none
            drafts = [for_serving(model, drafts[0])]
        leaves, structures = zip(*map(jax.tree.flatten, [model, *drafts]), strict=True)
        every, latest = list(chain(*leaves)), self._latest
        if (
            latest
            and _are_same(every, self._leaves)
            and structures == tuple(each.structure for each in latest.adapters)
        ):
            return latest
        weights = list(map(weights_of, self._models, leaves))
        version = Version(tuple(map(self._adapter_of, weights, structures)), weights)
        pairs = zip(every, chain(*weights), strict=True)
        self._writable = [(own, copy) for own, copy in pairs if own is not copy and own.flags.writeable]
        self._leaves = every
        return version


class _Contents:
    """All that a pytree's nodes refer to, as the garbage collector sees it: setting anything changes that."""

    def __init__(self, tree: Any) -> None:
        self._holders: dict[int, Any] = {}
        self._referents: list[Any] = []
        reached = [tree]
        while reached:
            kinds = set(filter(jax.tree_util.is_tree_node, set(map(type, reached))))
            found = {
                id(node): node for node in reached if type(node) in kinds and id(node) not in self._holders
            }
            self._holders |= found
            self._referents += (reached := gc.get_referents(*found.values()))

    def include(self, leaves: Sequence[Any]) -> bool:
        """A custom pytree may keep its leaves in objects that are not nodes."""
        return set(map(id, leaves)) <= set(map(id, self._referents))

    def are_unchanged(self) -> bool:
        return _are_same(gc.get_referents(*self._holders.values()), self._referents)


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
