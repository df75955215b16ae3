"""A model's parameters, under their names in a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flax import nnx

from ..cuts import sharding_of, with_length
from ..decoder import Decoder
from ..drafts import Draft
from ..layers import Bare, Linear
from ..memory import size_in_bytes
from ..quantisation.formats import IN_OUT, Quantised, WeightArrays

Loadable = Decoder | Draft


@dataclass(frozen=True)
class Wanted:
    module: nnx.Module
    parameter: nnx.Param
    transposed: bool  # a checkpoint stores it as the transpose of what is held
    path: tuple[Any, ...]  # of the module

    @property
    def linear(self) -> Linear | None:
        """The layer of which this is the weight."""
        module = self.module
        return module if isinstance(module, Linear) and self.parameter is module.parameters.weight else None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        linear = self.linear
        shape = linear.shape if linear and linear.format != IN_OUT else tuple(self.parameter.shape)
        if sharding := sharding_of(self.parameter):
            shape = with_length(shape, sharding.axis, sharding.spec.whole)
        return shape[::-1] if self.transposed else shape

    @property
    def size(self) -> int:
        return size_in_bytes(self.linear.arrays if self.linear else self.parameter)


def wanted_parameters(model: Loadable) -> dict[str, Wanted]:
    """The model's parameters under their names in a checkpoint, less its prefix."""
    wanted, nodes = {}, dict(nnx.iter_graph(model))
    for path, node in nodes.items():
        if not isinstance(node, nnx.Param):
            continue
        (top, *inner, leaf), module = path, nodes[path[:-1]]
        if leaf == "kv_scales" or (isinstance(module, Linear) and leaf in WeightArrays._fields[1:]):
            continue  # these have no tensor of their own name
        parts = [
            model.stored_layers if top == "layers" else top,
            *inner,
            leaf if leaf == "bias" or isinstance(node, Bare | nnx.LoRAParam) else "weight",
        ]
        stored_out_in = model.stores_out_in or top == "lm_head" or module is model.token_table
        if isinstance(module, Linear) and isinstance(module.format, Quantised):
            stored_out_in |= not module.format.is_rounded  # every maker's layout is read as [out, in]
        transposed = stored_out_in if leaf == "kernel" else leaf == "weight" and not stored_out_in
        wanted[".".join(map(str, parts))] = Wanted(module, node, transposed, path[:-1])
    return wanted


def embedding_name(model: Loadable, wanted: dict[str, Wanted]) -> str:
    return next(name for name, want in wanted.items() if want.module is model.token_table)
