"""The runner's part of a benchmark's command line."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax_mpk

from .jobs import Job, Settings
from .processes import run
from .ranking import is_sound, ranking


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _card(name: str) -> str:
    try:
        jax_mpk.runtime.resolve_target(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def add_options(parser: argparse.ArgumentParser, jobs: int | None = None, step_seconds: int = 90) -> None:
    """By default two cores are left free, since XLA's loop launches its kernels from the host."""
    jobs = jobs or max(1, len(os.sched_getaffinity(0)) - 2)
    add = parser.add_argument
    add("--jobs", type=positive, default=jobs, help=f"processes that compile side by side (default {jobs})")
    add("--seconds", type=positive, default=Settings.seconds, help="a limit for the whole run")
    add("--step-seconds", type=positive, default=step_seconds, help="and for each phase of a step")
    add("--cache", type=Path, metavar="FOLDER", help="keeps compiled programs and XLA's tuning between runs")
    add(
        "--plan-only",
        nargs="?",
        const="h100",
        type=_card,
        metavar="TARGET",
        help="list estimates, with no GPU",
    )
    add("--worst", type=positive, default=15, help="how many steps to list at the end")


def report(jobs: Sequence[Job], options: argparse.Namespace) -> None:
    """Prints a line of JSON for each job, and the worst to stderr. Exits with 1 if any failed or is wrong."""
    settings = Settings(options.jobs, options.seconds, options.step_seconds, options.cache, options.plan_only)
    lines = []
    for line in run(jobs, settings):
        print(json.dumps(line), flush=True)
        lines.append(line)
    print(*ranking(lines, options.worst), sep="\n", file=sys.stderr)
    if not all(map(is_sound, lines)):
        sys.exit(1)
