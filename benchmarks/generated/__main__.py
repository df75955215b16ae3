"""Times generated decode steps beside XLA, prints a line of JSON for each, and lists the worst.

    python -m benchmarks.generated --seeds 0 100 --seconds 180 > lines.jsonl
    python -m benchmarks.generated --seeds 0 100 --plan-only
    python -m benchmarks.generated 17 17,batch=8,stacking=list --explain h100

A step is a seed, and then any of its draws to force. Its line lists all but those that are "no" or
"none". The floor is the time to move the bytes needed at the card's bandwidth.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import jax_mpk
from benchmarks import runner
from benchmarks.architectures.architecture import abstract

from .step import case_of, generate


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.generated",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("steps", nargs="*", metavar="SEED[,NAME=VALUE]...")
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=(0, 0), metavar=("FIRST", "END"), help="a range"
    )
    parser.add_argument("--tiny", action="store_true", help="use the tests' sizes")
    parser.add_argument("--explain", metavar="TARGET", help="print each plan for a card, and time nothing")
    runner.add_options(parser)
    options = parser.parse_args(argv)
    names = [*options.steps, *map(str, range(*options.seeds))]
    if not names:
        parser.error("name a step, or a range of --seeds")
    try:
        steps = [generate(name, options.tiny) for name in names]
        jax_mpk.runtime.resolve_target(options.explain or "cpu")
    except ValueError as error:
        parser.error(str(error))

    if options.explain:
        for name, step in zip(names, steps, strict=True):
            report = jax_mpk.explain(step.step, *abstract(step.arguments()), target=options.explain)
            print(f"{name}: {step.choices}", report, "", sep="\n")
        return
    runner.report([runner.Job(name, partial(case_of, name, options.tiny)) for name in names], options)


if __name__ == "__main__":
    main()
