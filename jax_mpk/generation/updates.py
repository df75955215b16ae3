"""A model with new weights of the same shapes, for `Engine.update_weights`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .own import StepModel
from .own.contract import leaves_by_path


class Updater:
    """Knows one model's leaves by their paths, which take milliseconds to list."""

    def __init__(self, model: Any) -> None:
        self._structure: Any = jax.tree.structure(model)
        named = model.weights if isinstance(model, StepModel) else model
        self._places = {path: at for at, (path, _) in enumerate(leaves_by_path(named))}
        self._is_flat = isinstance(named, list) and [*self._places] == [f"/{at}" for at in range(len(named))]
        self._seen: dict[Any, list[int]] = {}  # by the structure of an update

    def serves(self, structure: Any) -> bool:
        return bool(structure == self._structure)

    def updated(self, held: list[Any], weights: Any) -> Any:
        """The model whose leaves are `held`, with these in their places."""
        given, structure = jax.tree.flatten(weights)
        if structure not in self._seen:
            self._seen[structure] = self._places_of(weights)
        leaves, paths, to_cast = list(held), list(self._places), []
        for at, new in zip(self._seen[structure], given, strict=True):
            old, new = held[at], new if isinstance(new, jax.Array | jax.ShapeDtypeStruct) else jnp.array(new)
            if new.shape != old.shape:
                raise ValueError(
                    f"The new weights{paths[at]} is {list(new.shape)}, and not {list(old.shape)}."
                )
            if isinstance(new, jax.ShapeDtypeStruct):
                leaves[at] = jax.ShapeDtypeStruct(old.shape, old.dtype)
                continue
            if new.is_deleted():
                raise ValueError(f"The new weights{paths[at]} has been donated or deleted.")
            if new.dtype != old.dtype and not all(
                jnp.issubdtype(one.dtype, jnp.floating) for one in (new, old)
            ):
                raise ValueError(
                    f"The new weights{paths[at]} is {new.dtype}, which is not cast to {old.dtype}."
                )
            leaves[at] = new
            to_cast += [at] if new.dtype != old.dtype else []
        for devices in {frozenset(leaves[at].sharding.device_set) for at in to_cast}:
            own = [at for at in to_cast if leaves[at].sharding.device_set == devices]
            dtypes = tuple(jax.dtypes.canonicalize_dtype(held[at].dtype) for at in own)
            for at, cast in zip(own, _cast([leaves[at] for at in own], dtypes), strict=True):
                leaves[at] = cast
        return self._structure.unflatten(leaves)

    def _places_of(self, weights: Any) -> list[int]:
        if self.serves(jax.tree.structure(weights)):
            return list(range(len(self._places)))
        paths = [path for path, _ in leaves_by_path(weights)]
        if self._is_flat and len(paths) == len(self._places):  # as `convert` flattens them
            return list(range(len(paths)))
        if unknown := [path for path in paths if path not in self._places]:
            counts = f": there are {len(paths):,} arrays, and it has {len(self._places):,}" * self._is_flat
            raise ValueError(f"The model has no weights{unknown[0]}{counts}.")
        # A State is often a part, such as the adapters alone.
        if (missing := sorted(self._places.keys() - paths)) and not (
            paths and isinstance(weights, nnx.State)
        ):
            raise ValueError(f"The new weights lack weights{missing[0]}.")
        return [self._places[path] for path in paths]


@partial(jax.jit, static_argnums=1)
def _cast(arrays: list[jax.Array], dtypes: tuple[np.dtype, ...]) -> list[jax.Array]:
    """In one call, since each takes the host longer than the device."""
    return [array.astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
