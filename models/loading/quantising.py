"""Gives each of an abstract model's matrices its format. Nothing else decides what is quantised."""

from __future__ import annotations

from flax import nnx

from ..experts import Router
from ..layers import Linear
from ..quantisation.formats import WeightFormat, require_format
from ..quantisation.schemes import Scheme
from ..quantisation.tensors import QuantisedTensor
from .parameters import Loadable, wanted_parameters
from .tensors import Tensor


def assign_formats(
    model: Loadable, quantize: str | None, scheme: Scheme | None, stored: dict[str, Tensor] | None = None
) -> None:
    """A matrix takes the checkpoint's format for it, or else `quantize`, or else stays plain.

    The `stored` tensors say what the checkpoint has. Until they are read, its scheme does.
    """
    chosen = require_format(quantize)

    def in_checkpoint(name: str, linear: Linear) -> WeightFormat | None:
        if scheme is None or linear is model.token_table:
            return None
        if stored is None:
            return scheme.expected(name.removesuffix(".weight"), linear.shape[-1])
        return tensor.format if isinstance(tensor := stored.get(name), QuantisedTensor) else None

    changes, follows_scheme = [], False
    for name, want in wanted_parameters(model).items():
        if (linear := want.linear) is None or isinstance(linear, Router):
            continue
        own = in_checkpoint(name, linear)
        follows_scheme |= own is not None
        # A matrix with one output is a gate: as small and as sensitive as a router.
        if format := own or (chosen if linear.shape[-2] > 1 else None):
            changes.append((want.path, linear, format))
    changes.sort(key=lambda change: change[1].shape[-1])  # so that a refusal names the narrowest

    def remade(old: Linear, format: WeightFormat) -> Linear:
        return Linear(old.shape, model.dtype, format, old.bias is not None, old.shard_spec)

    nodes = dict(nnx.iter_graph(model))
    linears = nnx.eval_shape(lambda: [remade(old, format) for _, old, format in changes])
    for (path, _, _), linear in zip(changes, linears, strict=True):
        setattr(nodes[path[:-1]], str(path[-1]), linear)
    names = (scheme.name if scheme and follows_scheme else None, quantize)
    model.quantize = "+".join(filter(None, names)) or None
