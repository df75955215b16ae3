"""Where draft tokens come from. Each proposer runs in the device's loop."""

from __future__ import annotations

from collections.abc import Sequence

from jax_mpk.models.drafts import AutoregressiveDraft, BlockDraft

from ...runner.adapter import ModelAdapter
from ...step import Wrapper
from .base import Proposer
from .draft_model import DraftModelProposer
from .learned import AutoregressiveProposer, BlockProposer
from .lookup import LookupProposer

__all__ = ["Proposer", "proposer_for"]


def proposer_for(adapters: Sequence[ModelAdapter], as_kernel: Wrapper = lambda step: step) -> Proposer:
    """For a model, and its draft if it has one."""
    if len(adapters) == 1:
        return LookupProposer(branches=not adapters[0].has_own_cache)
    if isinstance(adapters[1].model, BlockDraft):
        return BlockProposer(adapters, as_kernel)
    if isinstance(adapters[1].model, AutoregressiveDraft):
        return AutoregressiveProposer(adapters, as_kernel)
    return DraftModelProposer(adapters[1].structure, as_kernel)
