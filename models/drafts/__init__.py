"""Learned drafts: small models that read a target's layers, and propose its next tokens."""

from .base import AutoregressiveDraft, BlockDraft, Draft, DraftConfig

__all__ = ["AutoregressiveDraft", "BlockDraft", "Draft", "DraftConfig"]
