"""Chooses by cost: how long a chunk is, and whether prompts ride in decode steps or are packed in a pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

_EXACT_ROWS = 512  # in a pass of exact pieces, which costs little more than one piece would
_FEWEST_STEPS = 3  # that prompts may always take
_SLOWER_THAN_PASSES = 1.7  # that steps may always be, in bringing a first token
_ROWS_FOR_A_READ = 6  # of a prompt, whose attention in a step takes as long as reading their KV cache does
_UNHIDDEN_LAUNCHES = 1 / 3  # of a pass's, while the device runs a chunk


class Mixed(NamedTuple):
    """The shape of a mixed step."""

    batch: int  # the most requests that decode
    rows: int
    is_split: bool = (
        False  # for recurrent layers: only the rows after the batch's prefill, and just one prompt
    )

    def spare(self, decoding: int) -> int:
        return self.rows - (self.batch if self.is_split else decoding)


class Shapes(NamedTuple):
    """What there are programs for."""

    prefill_sizes: Sequence[int]  # of a pass, rising
    pieces: int = 1  # the most prompts in one
    mixed: Sequence[Mixed] = ()
    masked: Sequence[Mixed] = ()  # those of them that the host can mask
    scoring_size: int = 0  # of a pass that scores
    is_exact: bool = False  # a size is that of each piece in a pass, and nothing is padded

    def pieces_of(self, size: int) -> int:
        return min(self.pieces, max(1, _EXACT_ROWS // size)) if self.is_exact else self.pieces


class Costs(NamedTuple):
    """Estimates from a model's shapes, in any one unit. They use no clock, which could change a text."""

    step: Callable[[int], float]  # by its rows
    prefill: Callable[[int], float]  # by its size
    patience: float = math.inf  # how long the steps that prefill all waiting prompts may take
    attention: float = 0  # what each token in the KV cache of its requests adds to a step
    chunk: float = math.inf  # how long a chunk may take
    delivery: float = 0  # what the host spends on each request of a batch
    launches: float = 0  # on a pass
    contention: float = 0  # how long it may wait for the GIL in each turn, while a warm-up goes on

    def decode(self, requests: int, cached: int) -> float:
        """A step for so many requests, with so many tokens in the KV cache."""
        return self.step(requests) + self.attention * cached


class Plan(NamedTuple):
    size: int  # of the pass to run, or 0 if the prompts are better left to steps
    mixed: Mixed | None  # the shape of the next step, if it should prefill


def plan_chunk(
    costs: Costs,
    lengths: Sequence[int],
    requests: int,
    cached: int,
    left: int,
    is_hurried: bool,
    delay: float = 0,
) -> int:
    """For so many requests, with so many tokens in the KV cache, which lack up to so many more.

    A long chunk keeps new requests waiting, and runs past the ends of others. A short one outruns the host.
    In a hurry it is the shortest that the host can follow, and otherwise it leaves the host time to spare.
    The delay is what else the host's turn takes.
    """
    step = costs.decode(requests, cached)
    host = costs.delivery * requests * (1 if is_hurried else 2) + delay
    least = next((steps for steps in lengths if steps * step >= host), lengths[-1])
    most = min(least if is_hurried else max(costs.chunk / step, least), 2 * left - 1)
    return max(steps for steps in lengths if steps <= most)


def plan_prefill(
    costs: Costs, shapes: Shapes, decoding: int, backlog: int, packable: int, position: float = 0
) -> Plan:
    """For so many tokens to prefill, some of which could share a pass, while so many requests decode.

    The position is the mean of those tokens'.
    """

    def in_steps(tokens: int, is_hurried: bool) -> tuple[float, Mixed | None]:
        """What the best shape adds to steps that would run anyway. In a hurry, it must be done in time."""
        options: list[tuple[float, Mixed | None]] = [(math.inf, None)]
        patience = max(costs.patience, _SLOWER_THAN_PASSES * whole(tokens)[0]) if is_hurried else math.inf
        for shape in shapes.mixed:
            if decoding <= shape.batch and shape.spare(decoding) > 0:
                steps = tokens // shape.spare(decoding) + 1
                total = steps * max(costs.step(shape.rows), costs.delivery * decoding)
                total += tokens * position * costs.attention / _ROWS_FOR_A_READ
                anyway = (steps if decoding else 1) * costs.step(max(decoding, 1))
                if total <= patience or steps <= _FEWEST_STEPS:
                    options.append((total - anyway, shape))
        return min(options, key=lambda option: option[0])

    def one_pass(size: int) -> float:
        return max(costs.prefill(size), costs.launches * (_UNHIDDEN_LAUNCHES if decoding else 1))

    def whole(tokens: int) -> tuple[float, int]:
        """The cost of passes alone, and their size."""
        size = next((size for size in shapes.prefill_sizes if size >= tokens), shapes.prefill_sizes[-1])
        return one_pass(size) * max(tokens / size, 1), size

    def in_passes(tokens: int) -> tuple[float, int]:
        """The cost of the cheapest way that begins with a pass, and that pass's size."""
        options = [whole(tokens)]
        for part in [size for size in shapes.prefill_sizes if size < tokens <= options[0][1]][-1:]:
            rest = min(in_steps(tokens - part, is_hurried=True)[0], in_passes(tokens - part)[0])
            options.append((one_pass(part) + rest, part))
        return min(options)

    cost, size = in_passes(packable)
    # Even a long backlog is shortened by the steps between its passes, if their rows are the cheaper.
    for is_hurried in (True, False):
        added, mixed = in_steps(backlog, is_hurried)
        if added / backlog <= cost / packable:
            return Plan(0 if is_hurried else size, mixed)
    return Plan(size, None)
