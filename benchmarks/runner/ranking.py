"""Sums up a run: what failed, and the worst of the rest."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from .jobs import Line
from .processes import OUT_OF_TIME

_SLOW = 0.9  # of XLA's speed
_FAR = 1.5  # between an estimate and a time


def is_sound(line: Line) -> bool:
    return line.get("failure", OUT_OF_TIME) == OUT_OF_TIME and line.get("agrees", True)


def ranking(lines: Sequence[Line], most: int) -> Iterator[str]:
    def worst(title: str, among: list[Line], badness: Callable[[Line], float]) -> list[str]:
        ranked = sorted(among, key=badness, reverse=True)[:most]
        return ["", title, *(f"  {_label(line)}: {_figures(line)}" for line in ranked)] if ranked else []

    timed = [line for line in lines if "speedup" in line]
    estimated = [line for line in timed or lines if line.get("estimate_us")]
    if timed:
        speedups = [line["speedup"] for line in timed]
        slow, median = sum(each < _SLOW for each in speedups), statistics.median(speedups)
        title = f"{slow} of {len(timed)} are below {_SLOW}x, and the median is {median:.2f}x. The slowest:"
        yield from worst(title, timed, lambda line: -line["speedup"])
        far = [line for line in estimated if _misjudgement(line) > _FAR]
        yield from worst(f"{len(far)} estimates are off by over {_FAR} times:", far, _misjudgement)
    else:
        yield from worst(
            "The furthest above the floor:", estimated, lambda x: x["estimate_us"] / max(x["floor_us"], 1)
        )
    if unsound := [line for line in lines if not is_sound(line)]:
        yield from ["", f"{len(unsound)} FAILED OR DIFFER FROM XLA:"]
        yield from (f"  {_label(line)}: {line.get('failure') or line['faults'][0]}" for line in unsound)
    if late := [line["name"] for line in lines if line.get("failure") == OUT_OF_TIME]:
        yield from ["", f"No time was left for {' '.join(late)}"]


def _label(line: Line) -> str:
    return line["name"] + (f" at batch {line['batch']}" if "batch" in line else "")


def _misjudgement(line: Line) -> float:
    return max(line["estimate_us"] / line["mpk_us"], line["mpk_us"] / line["estimate_us"])


def _figures(line: Line) -> str:
    text = f"floor {line['floor_us']:,.0f} us, {line['hops']} hops, slow paths: {len(line['slow_paths'])}"
    if line["estimate_us"]:
        text = f"estimate {line['estimate_us']:,.0f}, {text}"
    if "speedup" in line:
        text = f"{line['speedup']:.2f}x, {line['mpk_us']:,.0f} against XLA's {line['xla_us']:,.0f}, {text}"
    return text + ", warned" * bool(line["warnings"])
