"""Chooses the stages that hand their output on behind a counter, where the others' data is its own flag.

A counter costs the hand-off one more trip to L2. In return the data needs no clearing, and its memory can be
used again.
"""

from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.tasks import Mailbox, Stage, Tasks
from jax_mpk.compiler.target import Tuning


def counted_stages(tasks: Tasks, tuning: Tuning) -> frozenset[Stage]:
    calls = [stage.call for stage in tasks.stages if stage.call]
    copied = {mailbox for call in calls for mailbox in call.copied}  # a copy cannot poll
    polled = {read for stage in tasks.stages for read in stage.primitive_reads}  # and these await none
    # With few rows, the longer hand-offs cost more than clearing does.
    is_worthwhile = bool(copied) and sum(box.nbytes for box in tasks.mailboxes) > tuning.cleared_bytes

    def is_counted(mailbox: Mailbox) -> bool:
        is_large = is_worthwhile and mailbox.nbytes >= tuning.counted_bytes
        return mailbox in copied or (is_large and mailbox not in polled)

    # A result has no pattern to spare for "unwritten".
    rereads = (
        read for stage in tasks.stages for read in stage.reads if isinstance(read.buffer, ResultBuffer)
    )
    early = frozenset(writer for read in rereads for writer, _ in tasks.writers_of(read))
    return early.union(stage for stage in tasks.stages if any(map(is_counted, stage.sent)))
