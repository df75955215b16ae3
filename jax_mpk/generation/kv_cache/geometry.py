"""The sizes of a KV cache. No JAX."""

from __future__ import annotations

from typing import NamedTuple


class Footprint(NamedTuple):
    """What a model's cache takes on each device."""

    token_bytes: int  # in all layers that attend
    windowed_bytes: int = 0  # the part of that in layers with a window
    window: int = 0  # the widest
    state_bytes: int = 0  # for each request


class Geometry(NamedTuple):
    pages: int  # in the pool
    page_size: int
    width: int  # of a request's table of pages
    request_slots: int
    window_pages: int = 0  # in the windowed layers, if they have a pool of their own
    window: int = 0
    states: int = 0  # rows of recurrent state: the request slots, then snapshots. A batch's lanes come on top

    @property
    def capacity(self) -> int:
        return self.width * self.page_size

    def bytes_of(self, footprint: Footprint) -> int:
        """On each device, with a lane for each request slot."""
        spared = (self.pages - self.window_pages) * footprint.windowed_bytes if self.window_pages else 0
        states = (self.states + self.request_slots) * footprint.state_bytes
        return (self.pages * footprint.token_bytes - spared) * self.page_size + states


def window_pages_needed(page_size: int, window: int, request_slots: int, ahead: int, prefilled: int) -> int:
    """So that they never run out, if requests decode so many tokens ahead and a batch prefills so many.

    A spare window keeps the end of a prompt for a later text.
    """
    behind, ahead, prefilled = (-(-tokens // page_size) for tokens in (window - 1, ahead, prefilled))
    return (request_slots + 1) * (behind + 1 + ahead) + prefilled
