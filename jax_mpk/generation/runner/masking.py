"""The host's part in a masked step: each row's allowed tokens, and each request's logit biases."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from ..sampling.masks import MaskedTree, masks_for
from ..scheduler import Entry
from .chunk import Masks
from .programs import Programs, Variant, with_row


class Masker:
    def __init__(self, programs: Programs) -> None:
        self._devices, self._shapes = programs.devices, cache(programs.masks)
        self._biases: jax.Array | None = None  # by request slot. The last row stays zero

    def send_biases(self, variant: Variant, decodes: Iterable[Entry]) -> None:
        """Of the requests that have just been admitted."""
        shape = self._shapes(variant).biases
        if self._biases is None:
            zeros = self._devices.put(np.zeros(shape.shape, shape.dtype))
            self._biases = with_row(
                zeros, np.int32(0), np.zeros(shape.shape[1], shape.dtype)
            )  # to compile it
        for entry in decodes:
            if entry.is_fresh and (given := entry.state.request.logit_bias):
                row = np.zeros(shape.shape[1], shape.dtype)
                row[list(given)] = list(given.values())
                self._biases = with_row(self._biases, np.int32(entry.slot), row)

    def masks(self, variant: Variant, lanes: Sequence[int], decodes: Sequence[Entry], trees: Any) -> Masks:
        """The requests must have all their earlier tokens. Any trees are as `Proposal.for_host` gives."""
        shapes = self._shapes(variant)
        slots, vocabulary = shapes.biases.shape
        bias_rows, masked = np.full(shapes.bias_rows.shape, slots - 1, np.int32), []
        table = None if trees is None else np.asarray(trees)
        for lane, entry in zip(lanes, decodes, strict=True):
            request = entry.state.request
            if entry.state.has_ended or not request.is_masked:
                continue
            tree = MaskedTree(request.constraint, lane) if table is None else _tree(request, table[lane])
            bias_rows[tree.first_row : tree.first_row + len(tree.tokens)] = (
                entry.slot if request.logit_bias else slots - 1
            )
            masked += [tree] if tree.tokens and request.constraint.binds else []
        return Masks(masks_for(masked, len(bias_rows), vocabulary), self._biases, bias_rows)


def _tree(request: Any, row: np.ndarray) -> MaskedTree:
    """Without the tokens that are only fed again."""
    (first_row, count, root), (tokens, parents) = row[:3].tolist(), row[3:].reshape(2, -1)
    return MaskedTree(
        request.constraint,
        first_row + root,
        tokens[root:count].tolist(),
        (parents[root:count] - root).tolist(),
    )
