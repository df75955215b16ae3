"""Checks and times many steps beside XLA, in processes that compile side by side and take turns to time.

    jobs = [Job(name, functools.partial(make_case, name)) for name in names]
    for line in run(jobs, Settings(processes=14)):
        ...

A command calls `add_options` and `report` instead.

A process takes a few steps, and exits after them, which frees the device's memory. It plans them and compiles
their kernels at any time. XLA tunes its own kernels on the device, so it compiles only while nobody times.
Arrays are drawn only when the process has the device to itself.
"""

from .command import add_options, positive, report
from .jobs import Case, Job, Line, Settings
from .processes import run

__all__ = ["Case", "Job", "Line", "Settings", "add_options", "positive", "report", "run"]
