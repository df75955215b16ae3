"""Plain Flax NNX language models, and a loader for their Hugging Face checkpoints."""

from .attention import LayerKind, Span, attend
from .checkpoint import load, load_abstract
from .decoder import Cache, Config, Decoder
from .drawing import random_cache, with_random_weights
from .errors import CheckpointError
from .rotary import Rotary
from .shapes import SHAPES, abstract_model
from .token_bans import TokenBans
from .tokenizer import Tokenizer

__all__ = [
    "SHAPES",
    "Cache",
    "CheckpointError",
    "Config",
    "Decoder",
    "LayerKind",
    "Rotary",
    "Span",
    "TokenBans",
    "Tokenizer",
    "abstract_model",
    "attend",
    "load",
    "load_abstract",
    "random_cache",
    "with_random_weights",
]
