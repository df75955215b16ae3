"""Finding markers in a text that arrives in pieces."""

from __future__ import annotations


def split_before(text: str, marker: str, spaces: str) -> tuple[str, str]:
    """What surely comes before the marker, and the rest: spaces, then the marker or what could become it."""
    at = text.find(marker)
    if at < 0:
        at = text.rfind(marker[0], max(0, len(text) - len(marker) + 1))  # no marker repeats its first letter
        if at < 0 or not marker.startswith(text[at:]):
            at = len(text)
    before = text[:at].rstrip(spaces)
    return before, text[len(before) :]
