"""A checkpoint's tokenizer and its chat template."""

from .tokenizer import Tokenizer

__all__ = ["Tokenizer"]
