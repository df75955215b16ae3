"""Builds SVG files. Text goes through an XML library, so it stays text."""

import os
from xml.etree import ElementTree

COLOURS = {
    "product": "#4c78a8",
    "attention": "#e45756",
    "recurrence": "#eeca3b",
    "light": "#54a24b",
    "write": "#f58518",
    "fence": "#b279a2",
}


def colour_of(kind: str) -> str:
    return COLOURS.get(kind, "#72b7b2")


class Picture:
    def __init__(self, width: float, height: float) -> None:
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.attrib |= {"width": f"{width:g}", "height": f"{height:g}", "font-family": "sans-serif"}
        self.add("rect", width=width, height=height, fill="white")

    def add(
        self, tag: str, text: str | None = None, tooltip: str | None = None, **attributes: float | str
    ) -> None:
        spelled = {
            k.replace("_", "-"): v if isinstance(v, str) else f"{v:.6g}" for k, v in attributes.items()
        }
        element = ElementTree.SubElement(self._root, tag, spelled)
        element.text = text
        if tooltip:
            ElementTree.SubElement(element, "title").text = tooltip

    def write(self, path: str | os.PathLike[str]) -> None:
        ElementTree.ElementTree(self._root).write(path, encoding="utf-8")
