"""Stacks of experts, in layouts that were made for single matrices."""

from __future__ import annotations

from collections.abc import Mapping

from ...loading.tensors import StoredTensor
from ..formats import Quantised
from ..tensors import QuantisedTensor, stack_quantised
from .base import StoredLayout


class Stacked:
    """Experts in a layout of single matrices: each of its tensors has one more axis, in front."""

    def __init__(
        self, layout: type[StoredLayout], stored: Mapping[str, StoredTensor], stem: str, format: Quantised
    ) -> None:
        own = {key: tensor for key, tensor in stored.items() if key.startswith(stem)}
        count = own[stem + layout.main].shape[0]
        # The others, such as the shape, are for all experts. The layout checks them as any matrix's.
        each = {key: part for key, part in own.items() if len(part.shape) > 1 and part.shape[0] == count}
        self.experts = [
            layout(own | {key: tensor.row(index) for key, tensor in each.items()}, stem, format)
            for index in range(count)
        ]
        # A family rearranges its stacks under this name, so none is mistaken for one in another order.
        self.name, self.keys = self.experts[0].name.removesuffix(".weight"), self.experts[0].keys

    def tensors(self) -> dict[str, QuantisedTensor]:
        parts = [part for expert in self.experts for part in expert.tensors().values()]
        return {self.name: stack_quantised(self.name, parts)}


def read_matrix(
    layout: type[StoredLayout], stored: Mapping[str, StoredTensor], stem: str, format: Quantised
) -> StoredLayout | Stacked:
    shape = stored[stem + layout.main].shape
    if ".experts." in stem and len(shape) == 3 and shape[0] and not layout.takes_stacks:
        return Stacked(layout, stored, stem, format)
    return layout(stored, stem, format)
