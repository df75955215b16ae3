"""Chooses the program that runs a batch, and when programs are compiled.

A cold engine compiles exactly what each batch needs, and waits for it. One that has begun to warm up never
waits: it takes the cheapest program that is ready, and the general ones can serve any batch.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import get_args

import jax

from jax_mpk.models.layers.prefill_attention import FUSED_BLOCK, History, history_before

from ..sampling import Features
from ..scheduler import Entry, Shapes
from ..statistics import Totals
from .compiling import compile_in_order, has_spare_cores
from .prefill import Pass, widest_fused_head
from .programs import Programs, Variant
from .setup import Setup

log = logging.getLogger("jax_mpk.engine")

_HISTORIES: tuple[History, ...] = get_args(History)  # each serves those before it too
_BACKGROUND_SHARE = 0.75  # of the cores
_SHRINK, _LEAST_TAIL = 4, 8  # a rollout's batch, as its texts end. Fewer rows would save little

Program = Variant | Pass


class Catalog:
    def __init__(self, programs: Programs, setup: Setup, totals: Totals) -> None:
        self._programs, self._setup, self._totals = programs, setup, totals
        self._has_cudnn = widest_fused_head() > 0 and any(
            each.dtype.itemsize == 2 for each in programs.adapters
        )
        self._ready: list[Program] = []  # of the warm-up
        self.unrehearsed: deque[Program] = deque()  # of those, the ones that the background compiled
        self._jobs: dict[Program, Future[None]] = {}  # of the background
        self._unfinished: set[Future[None]] = set()  # of those
        self._cold = setup.shapes if setup.mixes_when_cold else setup.shapes._replace(mixed=(), masked=())
        self._offer = 0, self._cold  # after so many were ready

    @property
    def shapes(self) -> Shapes:
        """Those that the scheduler may ask for now."""
        if (count := len(self._ready)) != self._offer[0]:
            ready, every, full = self._ready[:count], self._setup.shapes, self._samplers[0]
            sizes = [size for size in every.prefill_sizes if self._passes(size)[0] in ready]
            packs = all(one in ready for size in sizes for one in self._passes(size) if one.pieces > 1)
            mixed, masked = (
                [one for one in every.mixed if Variant(one.batch, full, one.rows, is_masked=kind) in ready]
                for kind in (False, True)
            )
            self._offer = (
                count,
                every._replace(
                    prefill_sizes=sizes, pieces=every.pieces if packs else 1, mixed=mixed, masked=masked
                ),
            )
        return self._offer[1]

    @property
    def pending(self) -> int:
        """The programs that the background has yet to compile."""
        return len(self._unfinished)

    def is_on_its_way(self, is_masked: bool, scores: bool) -> bool:
        """Whether the background has yet to compile what such a request needs. Then it alone should wait."""
        if not (is_masked or scores):
            return False
        masked, *scoring = self._special()
        needed = [masked] * is_masked + scoring * scores
        return any(program in self._jobs and not self._jobs[program].done() for program in needed)

    def step_for(self, needed: Variant) -> Variant:
        """A variant that serves this one. Its kind that speculates is compiled with it."""
        if serving := self._serving(needed):
            return min(serving, key=lambda one: (one.batch, sum(one.features)))
        mixed = [shape.batch for shape in self._setup.shapes.mixed if shape.rows == needed.rows]
        batch = min(size for size in mixed or self._setup.batch_sizes if size >= needed.batch)
        self._compile_now(variant := needed._replace(batch=batch))
        return variant

    def _serving(self, needed: Variant) -> list[Variant]:
        return [
            one
            for one in self._ready
            if isinstance(one, Variant) and one.rows == needed.rows and one.batch >= needed.batch
            if one.features.covers(needed.features) and one.is_masked == needed.is_masked
        ]

    def pass_for(self, size: int, pieces: Sequence[Entry], scores: bool = False) -> Pass:
        start = max(entry.start for entry in pieces)
        history = history_before(min(start, FUSED_BLOCK) if len(pieces) > 1 else start)
        serving = [
            one
            for one in (self._scoring_passes() if scores else self._passes(size))
            if one.size == size
            and one.pieces >= len(pieces)
            and _HISTORIES.index(one.history) >= _HISTORIES.index(history)
        ]
        serving.sort(key=lambda one: (one not in self._ready, one.pieces, _HISTORIES.index(one.history)))
        self._compile_now(serving[0])
        return serving[0]

    def kinds_of(self, program: Program) -> Sequence[Program]:
        """All that is compiled together with it."""
        if isinstance(program, Pass) or not self._programs.tree_shape(program):
            return [program]
        return [program._replace(speculates=kind) for kind in self._setup.speculates]

    def warm_up(self) -> Sequence[Program]:
        """Compiles side by side all that any batch can need, and gives those."""
        self.stop()
        return self._make_ready(self._menu())

    def begin_warm_up(self, on_ready: Callable[[], None]) -> Sequence[Program]:
        """Gives enough programs to serve any batch. Each of the others serves as soon as it is ready."""
        self.stop()
        general = self._general()
        compile_the_rest = partial(self._compile_in_background, self._menu()[len(general) :], on_ready)
        if not has_spare_cores():
            self._make_ready(general)
            compile_the_rest()
            return general
        try:
            return self._make_ready(general, meanwhile=compile_the_rest)
        except BaseException:
            self.stop()
            raise

    def warm_up_for(self, needed: Variant) -> Sequence[Program]:
        """Steps for this batch and for its longest texts, and every pass. Gives those that were not ready."""
        counts = [needed.batch]
        while counts[-1] // _SHRINK >= _LEAST_TAIL:
            counts.append(counts[-1] // _SHRINK)
        batches = {min(size for size in self._setup.batch_sizes if size >= count) for count in counts}
        steps = [
            needed._replace(batch=batch, is_masked=kind)
            for batch in sorted(batches, reverse=True)
            for kind in {False, needed.is_masked}
        ]
        passes = [one for size in self._setup.shapes.prefill_sizes for one in self._passes(size)]
        wanted: list[Program] = [
            *(one for one in steps if not self._serving(one)),
            *(one for one in passes if one not in self._ready),
        ]
        return self._make_ready(wanted) if wanted and not self.pending else []

    def _make_ready(
        self, wanted: Sequence[Program], meanwhile: Callable[[], None] = lambda: None
    ) -> Sequence[Program]:
        with self.compiling():
            jobs = compile_in_order(self._compile_and_log, wanted)
            try:
                meanwhile()
                for job in jobs:
                    job.result()
            finally:
                for job in jobs:
                    job.cancel()
        self._ready += [program for program in wanted if program not in self._ready]
        return wanted

    def _compile_in_background(self, programs: Sequence[Program], on_ready: Callable[[], None]) -> None:
        def compile_one(program: Program) -> None:
            try:
                self._compile_and_log(program)
            except Exception as error:
                log.warning("Serving without a program for %s, which failed to compile: %s", program, error)
            else:
                self._ready.append(program)
                self.unrehearsed.append(program)

        missing = [one for one in programs if one not in self._ready]
        self._jobs = dict(
            zip(missing, compile_in_order(compile_one, missing, _BACKGROUND_SHARE), strict=True)
        )
        self._unfinished = {*self._jobs.values()}
        for job in self._jobs.values():
            job.add_done_callback(self._unfinished.discard)
            job.add_done_callback(lambda _: on_ready())

    def stop(self) -> None:
        """Starts no more compilations in the background."""
        for job in self._jobs.values():
            job.cancel()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._totals.compile_seconds += time.perf_counter() - started

    @property
    def _samplers(self) -> list[Features]:
        """The one that serves any request, and then those that are quicker."""
        full, light = Features(*[True] * len(Features())), Features(temperature=True, logprobs=True)
        return [full, Features()] if jax.default_backend() == "cpu" else [full, Features(), light]

    def _passes(self, size: int) -> list[Pass]:
        """The first can take any one prompt. Only cuDNN's attention gains by knowing more."""
        pieces = self._setup.shapes.pieces_of(size)
        if self._setup.shapes.is_exact:
            return [Pass(size, count, _HISTORIES[-1]) for count in sorted({1, pieces})]
        if not self._has_cudnn:
            return [Pass(size, pieces, _HISTORIES[-1])]
        histories = _HISTORIES[: _HISTORIES.index(history_before(self._setup.context)) + 1]
        packed = [Pass(size, pieces, history) for history in _HISTORIES[:2] if pieces > 1]
        return [*(Pass(size, 1, history) for history in reversed(histories)), *packed]

    def _scoring_passes(self) -> list[Pass]:
        if (shapes := self._setup.shapes).is_exact:
            return [self._passes(size)[0]._replace(scores=True) for size in shapes.prefill_sizes]
        first, *others = self._passes(self._setup.shapes.scoring_size)
        return [one._replace(scores=True) for one in (first, *others[-1:]) if one is first or one.pieces > 1]

    def _general(self) -> list[Program]:
        """Those that serve any request, unless it is masked or scored."""
        sizes = self._setup.shapes.prefill_sizes
        passes = [
            self._passes(size)[0] for size in (sizes[::2] if self._setup.shapes.is_exact else sizes[-1:])
        ]
        return [Variant(self._setup.batch_sizes[-1], self._samplers[0]), *passes]

    def _special(self) -> list[Program]:
        """The general masked step, and the passes that score."""
        return [
            Variant(self._setup.batch_sizes[-1], self._samplers[0], is_masked=True),
            *self._scoring_passes(),
        ]

    def _menu(self) -> list[Program]:
        """The general programs, the special ones, and then the others as they are likely to be missed."""
        *smaller, largest = ((batch, 0) for batch in self._setup.batch_sizes)
        shapes = [largest, *smaller, *((each.batch, each.rows) for each in self._setup.shapes.mixed)]
        full, greedy, *others = self._samplers  # a greedy step's kernel is also part of the others
        steps = [Variant(batch, kind, rows) for kind in (greedy, full, *others) for batch, rows in shapes]
        by_size = map(self._passes, reversed(self._setup.shapes.prefill_sizes))
        passes = itertools.chain.from_iterable(itertools.zip_longest(*by_size))
        usual = [
            program
            for pair in itertools.zip_longest(steps, filter(None, passes))
            for program in pair
            if program
        ]
        kinds = [full] if jax.default_backend() == "cpu" else [full, greedy]
        masked = [Variant(batch, kind, rows, is_masked=True) for kind in kinds for batch, rows in shapes]
        return list(dict.fromkeys([*self._general(), *self._special(), *usual, *masked]))

    def _compile_now(self, program: Program) -> None:
        for kind in self.kinds_of(program):
            if not self._programs.is_compiled(kind):
                with self.compiling():
                    self._programs.compile(kind)

    def _compile_and_log(self, program: Program) -> None:
        started, menu = time.perf_counter(), self._menu()
        for kind in self.kinds_of(program):
            self._programs.compile(kind)
        done, seconds = (
            sum(self._programs.is_compiled(self.kinds_of(one)[-1]) for one in menu),
            time.perf_counter() - started,
        )
        log.info("Compiled %d of %d programs: %s, in %.1f s.", done, len(menu), program, seconds)
