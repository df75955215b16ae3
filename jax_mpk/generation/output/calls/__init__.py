"""How each family spells a tool call: a parser and a grammar for each, behind CallFormat."""

from .base import CallFormat
from .gemma import GEMMA
from .json_formats import GRANITE, HERMES, LLAMA, NEMOTRON, PHI
from .mistral import MISTRAL, MISTRAL_LIST
from .pythonic import LFM2, OLMO
from .qwen_xml import QWEN_XML

__all__ = ["FORMATS", "HERMES", "CallFormat"]

FORMATS = {
    "hermes": HERMES,
    "qwen-xml": QWEN_XML,
    "gemma4": GEMMA,
    "llama3": LLAMA,
    "mistral": MISTRAL,
    "mistral-list": MISTRAL_LIST,
    "lfm2": LFM2,
    "olmo3": OLMO,
    "granite3": GRANITE,
    "phi4-mini": PHI,
    "nemotron-json": NEMOTRON,
}
