"""One process: takes a few steps through their phases, and reports each."""

import faulthandler
import os
import sys
import textwrap
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import jax

from .jobs import Job, Line, Settings
from .trial import Trial
from .turns import Turns

_MODEST_SHARE = 0.15  # of the device's memory


class Progress(NamedTuple):
    job: int
    phase: str | None  # that now begins, if any
    found: Line
    is_last: bool = False


def work(
    jobs: Mapping[int, Job], settings: Settings, folder: Path, last_start: float, pipe: Connection
) -> None:
    """Steps that it has not finished when it ends are given to another process."""
    os.setpgid(0, 0)  # so that its compilers end with it
    if settings.cache:
        os.environ["JAX_MPK_CACHE_DIR"] = str(settings.cache / "jax_mpk")
    # Even within a run, one process finds there what another has tuned.
    jax.config.update("jax_compilation_cache_dir", str((settings.cache or folder) / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    with ExitStack() as held:
        _Worker(settings, pipe).run(jobs, Turns(folder), last_start, held)
        sys.stdout.flush()
        os._exit(0)  # sooner than by unloading every program, and with any lock still held


class _Worker:
    def __init__(self, settings: Settings, pipe: Connection) -> None:
        self._settings, self._pipe = settings, pipe
        self._trials: dict[int, Trial] = {}

    def run(self, jobs: Mapping[int, Job], turns: Turns, last_start: float, held: ExitStack) -> None:
        device = jax.devices()[0]
        with ThreadPoolExecutor(1, initializer=None if self._settings.plan_for else _give_way) as background:
            for number, job in jobs.items():
                if time.monotonic() < last_start:
                    background.submit(self._prepare, number, job).result()
        if not self._trials:
            return
        with turns.shared():
            for number, trial in list(self._trials.items()):
                self._phase(number, "compiling for XLA", trial.compile_xla)
        held.enter_context(turns.alone())
        for number, trial in list(self._trials.items()):
            if not self._phase(number, "timing", trial.time):
                return  # a fault on the device may have spoilt the process
        # Only its end gives the memory back, so the next one goes ahead only if there is plenty left.
        memory = device.memory_stats() or {}
        if memory.get("pool_bytes", 0) <= _MODEST_SHARE * memory.get("bytes_limit", 0):
            held.close()
        for number, trial in list(self._trials.items()):
            self._phase(number, "checking", trial.check, is_last=True)

    def _prepare(self, number: int, job: Job) -> None:
        def make() -> Line:
            case = job.make()
            self._trials[number] = Trial(case)
            return dict(case.facts)

        target = self._settings.plan_for
        if self._phase(number, "making", make):
            trial = self._trials[number]
            if (
                self._phase(number, "planning", lambda: trial.explain(target), is_last=bool(target))
                and not target
            ):
                self._phase(number, "compiling the kernel", trial.compile_kernel)

    def _phase(self, number: int, name: str, run: Callable[[], Line], is_last: bool = False) -> bool:
        """Whether it succeeded. If it takes too long, the process prints where it is, and ends."""
        self._pipe.send(Progress(number, name, {}))
        faulthandler.dump_traceback_later(self._settings.step_seconds, exit=True)
        try:
            found = run()
        except Exception as error:
            traceback.print_exc()
            message = textwrap.shorten(str(error), 300)
            found, is_last = {"failure": f"{name}: {type(error).__name__}: {message}"}, True
        faulthandler.cancel_dump_traceback_later()
        self._pipe.send(Progress(number, None, found, is_last))
        if is_last:
            self._trials.pop(number, None)
        return "failure" not in found


def _give_way() -> None:
    """Lowers this thread's priority, so that whoever is timing gets a core at once."""
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
