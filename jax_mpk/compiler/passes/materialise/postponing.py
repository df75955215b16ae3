"""Moves the light stages that nothing in the step waits for to a level that has workers to spare.

The copy of a convolution's last inputs is one. Beside a stage that has all workers, it would delay the next.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from jax_mpk.compiler.ir.tasks import Stage
from jax_mpk.compiler.target import Target

_MAX_DELAY = 4  # levels


def postponed(stages: Sequence[Stage], target: Target) -> tuple[Stage, ...]:
    urgent = {read.buffer for stage in stages if stage.kind != "write" for read in stage.reads}
    heavy_levels = {stage.level for stage in stages if stage.call}
    busy: Counter[int] = Counter()
    for stage in stages:
        busy[stage.level] += stage.workers * (stage.kind != "write")

    def moved(stage: Stage) -> Stage:
        can_wait = stage.kind == "light" and stage.sent and urgent.isdisjoint(stage.sent)
        if can_wait and busy[stage.level] > target.workers:
            for level in range(stage.level + 1, stage.level + _MAX_DELAY + 1):
                if level in heavy_levels and busy[level] + stage.workers <= target.workers:
                    busy.update({stage.level: -stage.workers, level: stage.workers})
                    return replace(stage, level=level)
        return stage

    return tuple(map(moved, stages))
