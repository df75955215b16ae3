"""The recorded times of one stage."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jax_mpk.report.summary import StageSummary

Times = NDArray[np.float64]


@dataclass(frozen=True)
class StageTimes:
    """Microseconds from the step's start, for each of the stage's workers."""

    summary: StageSummary
    workers: NDArray[np.int64]
    began: Times
    received: Times  # its inputs had arrived
    prepared: Times  # its prologue was done
    streamed: Times  # its last tile was multiplied
    ended: Times
    starved: Times  # a duration: how long it waited for tiles
    loading: tuple[Times, Times] | None  # when its loaders issued their first copy, and their last

    @property
    def is_working(self) -> NDArray[np.bool_]:
        """False for the splits of attention that a short context leaves idle."""
        working = self.streamed > self.received
        return working if working.any() else ~working

    @property
    def finishing(self) -> Times:
        return self.ended - np.maximum(self.streamed, self.received)

    def spans(self) -> Iterator[tuple[int, str, float, float]]:
        """Each worker, with what it did from when to when: wait, compute or load."""
        for at, worker in enumerate(self.workers.tolist()):
            yield worker, "wait", self.began[at], self.received[at]
            yield worker, "compute", self.received[at], self.ended[at]
            if self.loading:
                yield worker, "load", self.loading[0][at], self.loading[1][at]
