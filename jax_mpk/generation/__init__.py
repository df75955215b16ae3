"""Text generation: an engine that batches requests, and `generate` and `Chat` on it."""

from .chat import Chat
from .config import MAX_BATCH
from .engine import Engine
from .own import StepModel
from .request import Completion, Piece, Request
from .rollouts import Rollouts
from .sampling import Logprob, Sampling
from .served import Served
from .statistics import Statistics
from .text import MAX_ROWS, generate

__all__ = [
    "MAX_BATCH",
    "MAX_ROWS",
    "Chat",
    "Completion",
    "Engine",
    "Logprob",
    "Piece",
    "Request",
    "Rollouts",
    "Sampling",
    "Served",
    "Statistics",
    "StepModel",
    "generate",
]
