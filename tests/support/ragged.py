"""Steps whose rows belong to requests as data has it."""

from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    owners: np.ndarray
    slots: np.ndarray
    hidden: np.ndarray  # as `Span.ragged` takes them
    pages: np.ndarray


def draw_rows(generator, rows, requests, pages, page_size, pool):
    """Requests that decode, verify a tree or read a prompt, at any lengths, and then padding."""
    owners, slots, hidden = np.full(rows, requests), np.zeros(rows, int), np.zeros((rows, 64), bool)
    first, capacity = 0, pages * page_size
    for request in generator.permutation(requests):
        count = min(generator.choice([0, 1, 1, 1, 3, 16, rows // 2]), rows - first, capacity)
        start = generator.choice([0, capacity - count, generator.integers(capacity - count + 1)])
        owners[first : first + count], slots[first : first + count] = request, start + np.arange(count)
        if count <= 64 and generator.random() < 0.5:
            is_ancestor = np.eye(count, dtype=bool)
            for node in range(1, count):
                is_ancestor[node] |= is_ancestor[generator.integers(node)]
                hidden[first + node, : node + 1] = ~is_ancestor[node, node::-1]
        first += count
    table = generator.permutation(pool)[: requests * pages].reshape(requests, pages)
    words = np.packbits(hidden, axis=1, bitorder="little").view("<i4")
    return Rows(owners.astype(np.int32), slots.astype(np.int32), words, table.astype(np.int32))
