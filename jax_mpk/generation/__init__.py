"""Text generation for the models in jax_mpk.models: prefill by XLA, decode by the megakernel."""

from .chat import Chat
from .sampling import Sampling
from .session import Statistics
from .step import MAX_BATCH
from .text import Completion, generate

__all__ = ["MAX_BATCH", "Chat", "Completion", "Sampling", "Statistics", "generate"]
