"""Text generation: prefill by XLA, decode by the megakernel, and an engine that batches requests."""

from .chat import Chat
from .engine import Engine
from .request import Completion, Logprob, Piece, Request
from .sampling import Sampling
from .served import Served
from .sizing import MAX_BATCH
from .statistics import Statistics
from .step import MAX_ROWS
from .text import generate

__all__ = [
    "MAX_BATCH",
    "MAX_ROWS",
    "Chat",
    "Completion",
    "Engine",
    "Logprob",
    "Piece",
    "Request",
    "Sampling",
    "Served",
    "Statistics",
    "generate",
]
