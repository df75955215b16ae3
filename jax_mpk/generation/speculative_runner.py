"""A runner for one row, whose chunks either guess a tree of tokens a step or take plain steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from .decoding import FRESH_TOKEN, LAST_POSITION, PAGES, POSITION
from .drafting import chain_length
from .guess_cost import Measured, estimated_cost, measured_cost, remembered_cost
from .hindsight import Hindsight
from .pacing import Pacer
from .pages import BLANK, SINK
from .prefill import Place, chunk_size
from .programs import Variant
from .request import Request
from .runner import Outcome, Pending, Runner, in_order
from .sampling import Controls
from .scheduler import Decode, Read, Row
from .speculation import NOTHING, Progress, Speculation

_TIMED_LENGTH = 256  # of the text on which the two kinds of step are compared


class SpeculativeRunner(Runner):
    def __init__(self, speculation: Speculation, prefill_sizes: tuple[int, ...], *arguments: Any) -> None:
        self._speculation, self._prefill_sizes = speculation, prefill_sizes
        super().__init__(*arguments)

    def forget(self) -> None:
        super().forget()
        self._progress = Progress(None, None, None, None)
        # Plain steps leave the draft model's cache behind. For each such page, the first slot that it lacks.
        self._undrafted: dict[int, int] = {}

    def pacer_for(self, request: Request) -> Pacer:
        """Compiles what the request needs, unless that has been done."""
        variant, size, has_draft = self.variant_for([request]), self._speculation.tree_size, self._has_draft
        if self._speculation.guess_cost is not None:
            cost = self._speculation.guess_cost
        elif request.has_own_seed and self._programs.shapes[0].model.dtype != np.float32:
            cost = estimated_cost(self._programs.shapes, size)  # a seed's text must not hang on any timing
        else:
            cost = self._measured_cost(variant)
        most_tokens = 1 + chain_length(size, has_draft)
        pacer = Pacer(cost, most_tokens, self._programs.lengths, None if has_draft else Hindsight(size))
        if (
            jax.default_backend() != "cpu"
        ):  # a try's single steps wait for the host, which takes several steps
            pacer.consider_prompt(len(request.prompt))
        return pacer

    @in_order
    def decode(self, work: Decode, requests: Sequence[Request], variant: Variant) -> Pending:
        (row,), (position,), (is_fresh,) = work.rows, work.positions, work.are_fresh
        controls = self._controls_for(requests, variant)
        if not work.guesses:
            if is_fresh and row.stored < position:
                self._store_misplaced(row, variant, controls)
            if self._has_draft:  # even after a guessing step, its cache may lack the last two tokens
                self._note_undrafted(row, max(position - 1, 0), min(position + work.steps, row.limit))
            return super().decode(work, requests, variant)
        if self._undrafted:
            self._catch_draft_up(row, len(requests[0].prompt))
        if is_fresh:
            self._progress = self._progress_of(row.tokens, row.limit)
        self._progress, new = self._guess(variant, work.steps, self._progress, self._table_of(row), controls)
        return partial(self._accepted, new, self._progress)

    def read(self, work: Read, prompt_length: int) -> list[jax.Array]:
        row, size = work.row, self._geometry.page_size
        for index in range(row.stored // size, (row.stored + work.count - 1) // size + 1):
            if index * size + self._undrafted.get(row.pages[index], 0) >= row.stored:
                self._undrafted.pop(row.pages[index], None)
        return super().read(work, prompt_length)

    def copy_page(self, source: int, target: int) -> None:
        super().copy_page(source, target)
        if source in self._undrafted:
            self._undrafted[target] = self._undrafted[source]
        else:
            self._undrafted.pop(target, None)

    def warm_up(self, menu: Sequence[Variant], sizes: Sequence[int], context: int) -> None:
        super().warm_up(menu, sizes, context)
        for variant in menu if self._speculation.guess_cost is None else ():
            self._measured_cost(variant)

    @property
    def _has_draft(self) -> bool:
        return self._speculation.draft is not None

    def _kernels_of(self, variant: Variant) -> list[Variant]:
        guessing = variant._replace(guesses=True)
        return [guessing] if self._speculation.always_guesses else [guessing, variant]

    def _store_misplaced(self, row: Row, variant: Variant, controls: Controls) -> None:
        """Feeds again the tokens that the last tree left in the wrong slots."""
        self._seat(variant)
        for position in range(int(self._progress.cached), len(row.tokens) - 1):
            table = self._idle_table(1)
            table[0, [FRESH_TOKEN, POSITION, LAST_POSITION]] = row.tokens[position], position, position
            table[:, PAGES:] = self._table_of(row)
            self._chunk(variant, 1, table, controls)

    def _note_undrafted(self, row: Row, start: int, end: int) -> None:
        size = self._geometry.page_size
        for index in range(start // size, (end - 1) // size + 1):
            page, slot = row.pages[index], max(start - index * size, 0)
            self._undrafted[page] = min(slot, self._undrafted.get(page, slot))

    def _catch_draft_up(self, row: Row, prompt_length: int) -> None:
        """Reads into the draft model's cache what it lacks of the text, shared pages included."""
        size, end = self._geometry.page_size, len(row.tokens) - 1
        gaps = [
            at * size + self._undrafted.pop(page)
            for at, page in enumerate(row.pages)
            if page in self._undrafted
        ]
        start, prefill, pools = min(gaps, default=end), self._programs.prefills[-1], self.allocate()
        while start < end - 1:  # a guessing step feeds the draft its last two tokens
            padded = chunk_size(self._prefill_sizes, end - start)
            if not prefill.is_compiled(padded, start):
                with self._compiling():
                    prefill.compile(padded, start)
            place = Place(start, min(padded, end - start), prompt_length)
            pools[1], _ = prefill.run(self.weights[1], pools[1], row.tokens, place, row.pages, padded)
            start += padded

    def _table_of(self, row: Row) -> np.ndarray:
        table, pages = np.full((1, self._geometry.columns), BLANK, np.int32), self._pages_of(row)
        table[0, : len(pages)] = pages
        return table

    def _progress_of(self, tokens: Sequence[int], limit: int) -> Progress:
        text = np.zeros(self._geometry.width * self._geometry.page_size, np.int32)
        text[: len(tokens)] = tokens
        return Progress(text, *np.array([len(tokens), len(tokens) - 1, limit], np.int32))

    @in_order
    def _guess(
        self, variant: Variant, steps: int, progress: Progress, table: np.ndarray, controls: Controls
    ) -> tuple[Progress, jax.Array]:
        run = self._programs.chunks[variant._replace(guesses=True)][steps]
        (self._held_pools, progress), new = run(self.weights, self.allocate(), progress, table, controls)
        for array in (new, progress.length, progress.cached):
            array.copy_to_host_async()
        return progress, new

    def _accepted(self, new: jax.Array, progress: Progress) -> list[Outcome]:
        steps, length = np.asarray(new), int(progress.length)
        self._check()
        lag = len(self.weights)  # a draft's cache may lack the last two tokens
        stored, is_new = max(0, min(int(progress.cached), length - lag)), steps != NOTHING
        return [Outcome(steps[is_new].tolist(), int(is_new.any(1).sum()), stored, length)]

    def _rehearse(self, variant: Variant) -> None:
        if not variant.guesses:
            return super()._rehearse(variant)
        table = np.full((1, self._geometry.columns), SINK, np.int32)
        for steps in self._programs.chunks[variant]:
            self._guess(variant, steps, self._progress_of([0], 1), table, self._controls_for([], variant))

    def _measured_cost(self, variant: Variant) -> float:
        costs = self._programs.guess_costs
        if variant not in costs:
            with self._compiling():
                programs = " ".join(self._programs.digests[kernel] for kernel in self._kernels_of(variant))
                costs[variant] = remembered_cost(programs, partial(self._time_both_kinds, variant))
        return costs[variant]

    def _time_both_kinds(self, variant: Variant) -> Measured:
        """On a made-up text, in the page that no request holds. Its guesses differ, to reach many experts."""
        geometry, lengths, model = self._geometry, self._programs.lengths, self._programs.shapes[0].model
        room = geometry.width * geometry.page_size - self._speculation.tree_size
        length = min(_TIMED_LENGTH, min(room, model.context) // 2)
        text = [token % min(length // 2 + 1, model.vocabulary) for token in range(length)]
        progress = self._programs.devices.put(self._progress_of(text, length))
        table, controls = self._idle_table(1), self._controls_for([], variant)
        table[0, [POSITION, LAST_POSITION]] = length - 1
        self._seat(variant)

        def plain() -> int:
            return len(np.asarray(self._chunk(variant, lengths.plain[-1], table, controls)[0]))

        def guessing() -> int:
            pages = table[:, PAGES:]
            return len(np.asarray(self._guess(variant, lengths.guessing[-1], progress, pages, controls)[1]))

        measured = measured_cost(plain, guessing)
        self._check()
        return measured
