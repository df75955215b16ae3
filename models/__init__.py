"""Plain Flax NNX language models, and a loader for their Hugging Face checkpoints."""

from .decoder import Cache, Config, Decoder
from .drafts import AutoregressiveDraft, BlockDraft, Draft
from .errors import CheckpointError
from .layers.attention import LayerKind, Span, attend
from .layers.rotary import Rotary
from .loading.checkpoint import load, load_abstract
from .loading.drafts import load_mtp
from .loading.token_bans import TokenBans
from .random_weights import random_cache, with_random_weights
from .shapes import SHAPES, abstract_model
from .tokenizer import Tokenizer

__all__ = [
    "SHAPES",
    "AutoregressiveDraft",
    "BlockDraft",
    "Cache",
    "CheckpointError",
    "Config",
    "Decoder",
    "Draft",
    "LayerKind",
    "Rotary",
    "Span",
    "TokenBans",
    "Tokenizer",
    "abstract_model",
    "attend",
    "load",
    "load_abstract",
    "load_mtp",
    "random_cache",
    "with_random_weights",
]
