"""Adds each batch's time, tokens and bytes to an engine's totals."""

from __future__ import annotations

import time

from .runner.programs import Programs
from .runner.runner import Result
from .scheduler import Batch
from .statistics import Totals


class Accountant:
    def __init__(self, totals: Totals, tree_nodes: int) -> None:
        self._totals, self._tree_nodes = totals, tree_nodes
        self._until = 0.0  # the time up to which the device's seconds have been counted

    def add(self, programs: Programs, batch: Batch, result: Result, sent: float) -> None:
        # A batch that was queued behind another began when that ended.
        began, self._until, totals = max(sent, self._until), time.perf_counter(), self._totals
        totals.prefill_tokens += sum(entry.length for entry in batch.prefills)
        if not batch.decodes:
            totals.prefill_seconds += self._until - began
            return
        (model, *drafts), positions = programs.adapters, [entry.start for entry in batch.decodes]
        size = self._tree_nodes if batch.speculates else 1
        passes = programs.proposer.passes(size) if programs.proposer and batch.speculates else []
        drafting = sum(drafts[0].bytes_per_step(positions, tokens) for tokens in passes)
        totals.decode_seconds += self._until - began
        totals.steps += batch.steps
        totals.guessing_steps += batch.steps if batch.speculates else 0
        totals.row_steps += sum(output.steps for output in result.outputs)
        totals.tokens += sum(len(output.tokens) for output in result.outputs)
        totals.bytes_read += round(batch.steps * (model.bytes_per_step(positions, size) + drafting))
