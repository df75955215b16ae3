"""Proves the exchanges safe on all ranks.

Every rank runs this one plan, and an exchange's task sends before it waits. So the earliest unfinished task
of any rank can always send, and once all ranks are there it can end: no wait is circular across ranks either.

A worker's exchanges alternate between two slots. It writes one again only after the exchange between has
brought every rank's part, which each sent after reading that slot. So no exchange may leave a rank out.
"""

from collections.abc import Iterator

import numpy as np

from jax_mpk.compiler.ir.plan import MAX_TRADES, SLOTS, Memory, Schedule
from jax_mpk.compiler.ir.tasks import Stage
from jax_mpk.compiler.target import Target


def rank_faults(schedule: Schedule, memory: Memory, target: Target) -> Iterator[tuple[Stage, str]]:
    peers, trades = memory.peers, np.zeros(target.workers, int)
    for stage in schedule.stages:
        if not stage.call or not (trade := stage.call.trade):
            continue
        if trade.ranks != peers.ranks:
            yield stage, f"trades with {trade.ranks} of {peers.ranks} ranks, and so may overtake the others"
        if trade.slot_bytes > peers.slot_bytes or peers.slot_bytes % 16:
            yield stage, "overruns its slot in the other ranks' mailboxes"
        if peers.slots_at + target.workers * SLOTS * peers.ranks * peers.slot_bytes > peers.mailbox_bytes:
            yield stage, "has slots outside the other ranks' mailboxes"
        np.add.at(
            trades, (schedule.first_worker[stage] + np.arange(stage.tasks) % stage.workers) % len(trades), 1
        )
        if trades.max() > MAX_TRADES:
            yield (
                stage,
                f"takes a worker past {MAX_TRADES:,} exchanges in one step, where their tags would repeat",
            )
