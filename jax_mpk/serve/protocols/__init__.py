"""The fields of each route's body. One that is unknown, or asks for what the server cannot do, is refused."""

from .base import Body, GenerationBody
from .completions import Call, ChatBody, CompletionBody, Message, Part, TextBody
from .messages import MessagesBody
from .responses import ResponsesBody
from .tokens import DetokenizeBody, TokenizeBody

__all__ = [
    "Body",
    "Call",
    "ChatBody",
    "CompletionBody",
    "DetokenizeBody",
    "GenerationBody",
    "Message",
    "MessagesBody",
    "Part",
    "ResponsesBody",
    "TextBody",
    "TokenizeBody",
]
