"""Plain Flax NNX language models, and a loader for their Hugging Face checkpoints."""

from .attention import Span
from .checkpoint import load, load_abstract
from .decoder import Cache, Config, Decoder
from .drawing import random_cache, with_random_weights
from .errors import CheckpointError
from .shapes import SHAPES, abstract_model
from .tokenizer import Tokenizer

__all__ = [
    "SHAPES",
    "Cache",
    "CheckpointError",
    "Config",
    "Decoder",
    "Span",
    "Tokenizer",
    "abstract_model",
    "load",
    "load_abstract",
    "random_cache",
    "with_random_weights",
]
