"""The devices that a step under `shard_map` runs on. Each runs the same plan, and learns its rank as data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

COLLECTIVES = frozenset(
    {"axis_index", "psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant"}
    | {"all_to_all", "reduce_scatter", "ppermute", "pbroadcast"}
)


class Ranks(NamedTuple):
    """A mesh's axes. A rank is a row-major position among them."""

    names: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def total(self) -> int:
        return math.prod(self.sizes)


def axis_names(params: dict[str, Any]) -> Sequence[Any]:
    names = params.get("axes", params.get("axis_name"))
    return names if isinstance(names, tuple | list) else [names]


def ranks_spanned(eqn: Any) -> Ranks | None:
    """The mesh of a collective over several of its devices; None for any other equation."""
    mesh = eqn.ctx.cur_abstract_mesh if eqn.primitive.name in COLLECTIVES else None
    names = axis_names(eqn.params) if mesh else ()
    if not mesh or not set(names) <= set(mesh.manual_axes) or all(mesh.shape[name] == 1 for name in names):
        return None
    return Ranks(tuple(mesh.manual_axes), tuple(mesh.shape[name] for name in mesh.manual_axes))


def is_alone_on(eqn: Any, name: Any) -> bool:
    mesh = eqn.ctx.cur_abstract_mesh
    if mesh is not None and name in mesh.shape:
        return bool(mesh.shape[name] == 1)
    try:
        return not isinstance(name, int) and jax.lax.axis_size(name) == 1
    except NameError:
        return False
