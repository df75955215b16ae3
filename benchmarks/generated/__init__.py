"""Decode steps drawn from a seed, in spellings that nobody has tuned the compiler for."""

from .step import GeneratedStep, generate

__all__ = ["GeneratedStep", "generate"]
