"""PEFT's LoRA adapters: where one lies, what its config allows, and how its tensors change a model."""

from .adaptation import Adaptation
from .sources import Adapter, find_sources

__all__ = ["Adaptation", "Adapter", "find_sources"]
