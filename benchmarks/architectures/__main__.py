"""Times recent architectures under jax_mpk and XLA on random weights, and prints a line of JSON for each.

    python -m benchmarks.architectures mamba2 whisper deepseek-absorbed:32000
    python -m benchmarks.architectures rwkv7 rwkv7::8 griffin:1024:8 --jobs 3
    python -m benchmarks.architectures gemma4-31b --layers 12 --explain h100

A row is NAME[:POSITION[:BATCH]]. With none, every architecture runs. The floor is the time to move the bytes
needed at the card's bandwidth; the bytes read are the plan's, with every cache full. Several jobs overstate
each compile time, and disturb each other while XLA tunes its kernels.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax_mpk
from benchmarks import runner
from benchmarks.runner import positive

from . import ARCHITECTURES, Architecture
from .timing import case_of, match_products_only


class Row(NamedTuple):
    name: str
    position: int | None = None
    batch: int | None = None


def parse_row(text: str) -> Row:
    name, *numbers = text.split(":")
    if name not in ARCHITECTURES:
        raise argparse.ArgumentTypeError(f"the name must be one of {', '.join(ARCHITECTURES)}, not {name!r}")
    if len(numbers) > 2:
        raise argparse.ArgumentTypeError(f"a row is NAME[:POSITION[:BATCH]], not {text!r}")
    return Row(name, *(positive(number) if number else None for number in numbers))


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.architectures",
        description=__doc__,
        epilog=f"names: {' '.join(ARCHITECTURES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", type=parse_row)
    for size in ("layers", "batch", "position"):
        parser.add_argument(f"--{size}", type=positive)
    parser.add_argument("--tiny", action="store_true", help="use the tests' sizes")
    parser.add_argument("--products-only", action="store_true", help="match no attention or recurrent state")
    parser.add_argument("--explain", metavar="TARGET", help="print each plan for a card, and time nothing")
    runner.add_options(parser, jobs=1, step_seconds=600)
    return parser.parse_args(argv)


def sized(row: Row, options: argparse.Namespace) -> Architecture:
    model = ARCHITECTURES[row.name].tiny() if options.tiny else ARCHITECTURES[row.name]
    sizes = {
        "layers": options.layers,
        "batch": row.batch or options.batch,
        "position": row.position or options.position,
    }
    return model.replace(**{size: value for size, value in sizes.items() if value})


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    rows = [(row.name, sized(row, options)) for row in options.rows or map(Row, ARCHITECTURES)]
    if options.explain:
        if options.products_only:
            match_products_only()
        for name, model in rows:
            print(f"{name} needs {model.needed_bytes() / 1e9:.3g} GB at position {model.position:,}")
            print(
                jax_mpk.explain(model.step, *model.abstract_arguments(), target=options.explain), end="\n\n"
            )
        return
    jobs = [runner.Job(name, partial(case_of, model, options.products_only)) for name, model in rows]
    runner.report(jobs, options)


if __name__ == "__main__":
    main()
