"""A batch as the one array of integers that goes to the device, and that array's parts there.

It is a table with a row for each lane of a step and for each piece of a prompt, and then the pieces' tokens.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..kv_cache.block_pool import BLANK, SINK
from ..kv_cache.geometry import Geometry
from ..sampling import Sampling
from ..sampling.options import CONTROL_WORDS
from ..scheduler import Entry

NO_SLOT = 1 << 30  # out of range, so nothing is stored there
ON_DEVICE = -1  # in place of a token that the last batch chose
_CONTROLS = 7  # the column at which they begin
_PAGES = _CONTROLS + CONTROL_WORDS
_GREEDY = Sampling().words()


class Inputs(NamedTuple):
    """All but the last have an entry for each row of the table."""

    request_slots: Any
    last_tokens: Any  # for a piece, the token that follows it
    starts: Any
    last_positions: Any
    offsets: Any
    counts: Any  # of tokens; for a lane that speculates, the draft's nodes that it may verify
    prompt_lengths: Any
    controls: Any
    pages: Any
    window_pages: Any
    tokens: Any  # [size], where the pieces' offsets have them


class Packing(NamedTuple):
    """The shape of such an array."""

    geometry: Geometry
    lanes: int
    pieces: int = 0
    size: int = 0

    @property
    def shape(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(((self.lanes + self.pieces) * self._columns + self.size,), np.int32)

    @property
    def _columns(self) -> int:
        return _PAGES + self.geometry.width * (2 if self.geometry.window_pages else 1)

    def pack(
        self, decodes: Iterable[tuple[int, Entry]] = (), prefills: Sequence[Entry] = (), idle_at: int = 0
    ) -> np.ndarray:
        """Each decode comes with its lane. Other lanes stay at one position, in a page that nobody holds."""
        packed = np.full(self.shape.shape, BLANK, np.int32)
        table, tokens = self._split(packed)
        table[:, :_PAGES] = NO_SLOT, 0, idle_at, idle_at, self.size, idle_at, 0, *_GREEDY
        is_idle, windows = np.ones(len(table), bool), _PAGES + self.geometry.width
        for row, entry in (*decodes, *enumerate(prefills, self.lanes)):
            request, token = entry.state.request, entry.tokens[-1] if entry.tokens else ON_DEVICE
            token = token if row < self.lanes else entry.state.tokens[entry.start + entry.length]
            # Where keys depend on a prompt's length, the salt is the length that they are computed for.
            length = (row >= self.lanes and entry.state.salt) or len(request.prompt)
            offset = row if row < self.lanes else entry.offset
            header = entry.slot, token, entry.start, entry.limit - 1, offset, entry.length, length
            table[row, : _PAGES + len(entry.pages)] = (*header, *request.controls, *entry.pages)
            if entry.window_pages:
                table[row, windows : windows + len(entry.window_pages)] = entry.window_pages
            is_idle[row] = False
        table[is_idle, _PAGES:] = SINK
        for entry in prefills:
            # Padding repeats the last token, since another might bring a NaN that the prompt does not have.
            tokens[entry.offset :] = entry.tokens[-1]
            tokens[entry.offset : entry.offset + entry.length] = entry.tokens
        return packed

    def unpack(self, packed: jax.Array) -> Inputs:
        (table, tokens), windows = self._split(packed), _PAGES + self.geometry.width
        pages = table[:, _PAGES:windows], table[:, windows:] if self.geometry.window_pages else None
        return Inputs._make(
            [*(table[:, at] for at in range(_CONTROLS)), table[:, _CONTROLS:_PAGES], *pages, tokens]
        )

    def _split(self, packed: Any) -> tuple[Any, Any]:
        end = len(packed) - self.size
        return packed[:end].reshape(-1, self._columns), packed[end:]
