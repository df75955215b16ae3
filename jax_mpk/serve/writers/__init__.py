"""Each API's answer, whole or as server-sent events."""

from .base import Writer
from .completions import ChatWriter, TextWriter
from .messages import MessagesWriter
from .responses import ResponsesWriter

__all__ = ["ChatWriter", "MessagesWriter", "ResponsesWriter", "TextWriter", "Writer"]
