"""Deals steps out to processes, and gathers their lines whatever becomes of the processes."""

import contextlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

from .jobs import Job, Line, Settings
from .worker import Progress, work

OUT_OF_TIME = "the run was out of time"
_MOST_STEPS = 4  # for one process. More would waste less in waiting, and lose more to a crash
_CLOSING_SECONDS, _CLOSING_SHARE = 60, 0.4  # the end of a limited run, in which no step starts


class _Process:
    def __init__(self, jobs: Mapping[int, Job], settings: Settings, folder: Path, last_start: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe(duplex=False)
        self.unfinished = list(jobs)
        self.latest, self.since = Progress(-1, None, {}), time.monotonic()
        self._process = context.Process(target=work, args=(jobs, settings, folder, last_start, theirs))
        platforms = {"JAX_PLATFORMS": "cpu"} if settings.plan_for else {}
        with patch.dict(os.environ, platforms, XLA_PYTHON_CLIENT_PREALLOCATE="false"):
            self._process.start()
        theirs.close()

    def receive(self) -> Progress | None:
        """None once it has ended."""
        try:
            self.latest, self.since = self.pipe.recv(), time.monotonic()
        except EOFError:
            self._process.join()
            return None
        if self.latest.is_last:
            self.unfinished.remove(self.latest.job)
        return self.latest

    def failure(self, step_seconds: float) -> str | None:
        """Why it ended, if one step is to blame."""
        if self.latest.phase and time.monotonic() - self.since > 0.95 * step_seconds:
            return f"{self.latest.phase}: over {step_seconds:g} seconds"
        code = self._process.exitcode
        return (
            f"{self.latest.phase or 'between phases'}: its process ended with code {code}" if code else None
        )

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.pipe.close()


def run(jobs: Sequence[Job], settings: Settings) -> Iterator[Line]:
    """One line for each job, as soon as it is finished or has failed."""
    end = time.monotonic() + settings.seconds
    last_start = end - (0 if settings.plan_for else min(_CLOSING_SECONDS, _CLOSING_SHARE * settings.seconds))
    lines: dict[int, Line] = {number: {"name": job.name} for number, job in enumerate(jobs)}
    waiting, running = deque(lines), list[_Process]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            while (now := time.monotonic()) < end:
                while waiting and now < last_start and (free := settings.processes - len(running)):
                    # The last steps are spread over more processes than are free, since others soon will be.
                    count = min(_MOST_STEPS, math.ceil(len(waiting) / max(free, settings.processes // 2)))
                    dealt = {number: jobs[number] for number in (waiting.popleft() for _ in range(count))}
                    running.append(_Process(dealt, settings, Path(folder), last_start))
                if not running:
                    break
                ready = wait([process.pipe for process in running], min(end - now, 3600))
                for process in [process for process in running if process.pipe in ready]:
                    if progress := process.receive():
                        lines[progress.job] |= progress.found
                        if progress.is_last:
                            yield lines.pop(progress.job)
                        continue
                    running.remove(process)
                    if (failure := process.failure(settings.step_seconds)) and process.unfinished:
                        blamed = process.latest.job if process.latest.phase else process.unfinished[0]
                        process.unfinished.remove(blamed)
                        yield lines.pop(blamed) | {"failure": failure}
                    waiting.extendleft(reversed(process.unfinished))
                    process.close()
        finally:
            for process in running:
                process.close()
    for line in lines.values():
        yield line | {"failure": OUT_OF_TIME}
