"""Times recent architectures under jax_mpk and XLA on random weights, and prints a line of JSON for each.

    python -m benchmarks.architectures mamba2 whisper deepseek-absorbed:32000
    python -m benchmarks.architectures gemma4-31b --layers 12 --explain h100

A row is NAME[:POSITION]. With none, every architecture runs. The floor is the time to move the bytes needed
at the measured bandwidth; the bytes read are the plan's, with every cache full.
"""

import argparse
import json
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import jax

import jax_mpk
from benchmarks.decoder import device_draws
from jax_mpk.bench.bandwidth import read_bandwidth

from . import ARCHITECTURES, Architecture
from .timing import ENGINES, measure, start_compiling


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_row(text: str) -> tuple[str, int | None]:
    name, colon, position = text.partition(":")
    if name not in ARCHITECTURES:
        raise argparse.ArgumentTypeError(f"the name must be one of {', '.join(ARCHITECTURES)}, not {name!r}")
    return name, positive(position) if colon else None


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
    parser.add_argument("--explain", metavar="TARGET", help="print each plan for a card, and time nothing")
    parser.add_argument(
        "--together", action="store_true", help="compile all rows at once, which overstates each compile time"
    )
    return parser.parse_args(argv)


def sized(name: str, position: int | None, options: argparse.Namespace) -> Architecture:
    model = ARCHITECTURES[name].tiny() if options.tiny else ARCHITECTURES[name]
    sizes = {"layers": options.layers, "batch": options.batch, "position": position or options.position}
    return model.replace(**{size: value for size, value in sizes.items() if value})


def time_rows(rows: Sequence[tuple[str, Architecture]], together: bool) -> bool:
    """Whether the engines agreed on every row."""
    bandwidth, draw, agreed = read_bandwidth(), device_draws(), True
    with ThreadPoolExecutor((len(ENGINES) + 1) * len(rows)) as pool:
        early = {model: start_compiling(model, pool) for _, model in rows} if together else {}
        # XLA tunes on the device as it compiles, so nothing is timed meanwhile.
        for loops, report in early.values():
            wait(loops.values())
            wait([report])
        for name, model in rows:
            try:
                figures = measure(model, early.get(model) or start_compiling(model, pool), draw)
            except Exception:  # the other rows are still worth their times
                traceback.print_exc()
                figures = {"agrees": False}
            line = {"name": name, "layers": model.layers, "batch": model.batch, "position": model.position}
            line |= figures | {
                "floor_us": round(model.needed_bytes() / bandwidth * 1e6, 1),
                "bytes_needed": model.needed_bytes(),
                "device": jax.devices()[0].device_kind,
            }
            print(json.dumps(line), flush=True)
            agreed &= figures["agrees"]
    return agreed


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    chosen = options.rows or [(name, None) for name in ARCHITECTURES]
    rows = [(name, sized(name, position, options)) for name, position in chosen]
    if options.explain:
        for name, model in rows:
            print(f"{name} needs {model.needed_bytes() / 1e9:.3g} GB at position {model.position:,}")
            print(
                jax_mpk.explain(model.step, *model.abstract_arguments(), target=options.explain), end="\n\n"
            )
    elif not time_rows(rows, options.together):
        sys.exit("A row has no times: it failed, or jax_mpk's logits differ from XLA's.")


if __name__ == "__main__":
    main()
