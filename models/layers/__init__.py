"""Layers that several families share. Each computes in the dtype of its input."""

from .activations import ACTIVATIONS, gate_halves, scaled
from .embedding import Embedding, as_head, look_up
from .factory import Bare, Factory
from .linear import Linear
from .lora import LoRA
from .norms import LayerNorm, RMSNorm, normalise

__all__ = [
    "ACTIVATIONS",
    "Bare",
    "Embedding",
    "Factory",
    "LayerNorm",
    "Linear",
    "LoRA",
    "RMSNorm",
    "as_head",
    "gate_halves",
    "look_up",
    "normalise",
    "scaled",
]
