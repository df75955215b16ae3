"""`train_draft`: shares a budget of time between writing texts and learning from them."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.generation.checks import is_number, positive
from jax_mpk.generation.config import require_engine
from jax_mpk.generation.prompts import Prompt
from jax_mpk.generation.served import Served, require_served
from jax_mpk.models.memory import free_bytes

from .corpus import Corpus, Text, Writer
from .distillation import Distiller
from .folder import Folder
from .prompts import Prompts, prompts_for
from .student import Student
from .teacher import Batch, Teacher

_WRITING_SHARE = 0.45  # of the time
_REPORT_SECONDS, _SAVE_SECONDS = 15.0, 60.0
_LAST_SECONDS = 3.0  # to measure and to save
_MEMORY_SHARE, _CPU_BYTES = 0.4, 2 << 30  # for what the teacher gives
_GPU_TOKENS, _FEWEST_TEXTS, _MOST_TEXTS = 24_576, 8, 64  # in a batch
_ANCHORS = 32  # for each text in a step
_MOST_LAYERS = 16


@dataclass(frozen=True)
class TrainingStatus:
    """How far a training is, over all the calls that have worked on it."""

    seconds: float = 0.0
    texts: int = 0  # that the model has written to be trained on
    tokens: int = 0  # in their answers
    is_written: bool = False
    steps: int = 0
    progress: float = 0.0  # of the steps' schedule, from 0 to 1
    loss: float | None = None
    tokens_per_round: float | None = None  # of a greedy chain, on the held-out prompts

    def __str__(self) -> str:
        clock = f"{int(self.seconds) // 60}:{int(self.seconds) % 60:02}"
        if self.tokens_per_round is None:
            return f"{clock}  the model has written {self.texts:,} texts, with {self.tokens:,} tokens"
        return (
            f"{clock}  step {self.steps:,} ({self.progress:.0%}), loss {self.loss:.2f}, "
            f"{self.tokens_per_round:.2f} tokens a round on held-out prompts"
        )


def _show(status: TrainingStatus) -> None:
    print(status, file=sys.stderr, flush=True)


def train_draft(
    model: Served,
    out: str | os.PathLike[str],
    minutes: float = 10,
    prompts: Iterable[Prompt] | None = None,
    *,
    layers: int = 3,
    max_texts: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    engine: str = "mpk",
    on_progress: Callable[[TrainingStatus], None] | None = _show,
) -> TrainingStatus:
    """Distils a block draft from text that the model writes itself. `jax_mpk.load(out)` then opens it.

    Args:
        model: from jax_mpk.load, or your own whose forward calls `span.tap`.
        out: a new or empty folder. One that holds an interrupted training is resumed.
        minutes: for writing, compiling and training together, those before an interruption included.
        prompts: as `Engine.submit` takes them. The model answers these first, and then invents its own.
        layers: the draft's.
        max_texts: ends the writing early, and max_steps the training.
        engine: "xla" writes without megakernels.
        on_progress: called every few seconds. By default it prints to stderr.
    """
    began = time.monotonic()
    require_served(model)
    require_engine(engine)
    if not (is_number(Real, minutes) and 0 < minutes < math.inf):
        raise ValueError(f"minutes must be a positive number, not {minutes!r}.")
    if not (is_number(Integral, seed) and seed >= 0):
        raise ValueError(f"The seed must be a whole number, 0 or more, not {seed!r}.")
    if positive("layers", layers) > _MOST_LAYERS:
        raise ValueError(f"A draft may have up to {_MOST_LAYERS} layers, not {layers}.")
    texts, steps = (
        math.inf if most is None else positive(name, most)
        for name, most in (("max_texts", max_texts), ("max_steps", max_steps))
    )
    run = _Run(model, prompts_for(model, prompts, seed), int(seed), began, on_progress)
    digest = hashlib.sha256(repr(run.prompts.given).encode()).hexdigest()
    settings = {
        "model": run.teacher.fingerprint(),
        "seed": int(seed),
        "prompts": digest,
        "layers": int(layers),
    }
    with Folder.claimed(out, settings) as folder:
        corpus = run.write(folder, 60 * minutes * _WRITING_SHARE, texts, engine)
        run.distil(folder, corpus, 60 * minutes - _LAST_SECONDS, steps, int(layers))
        folder.finish()
    return run.status


class _Every:
    """Says when so many seconds have passed."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._last = seconds, time.monotonic()

    def __bool__(self) -> bool:
        if is_due := time.monotonic() - self._last >= self._seconds:
            self._last = time.monotonic()
        return is_due


class _Run:
    def __init__(
        self,
        model: Served,
        prompts: Prompts,
        seed: int,
        began: float,
        on_progress: Callable[[TrainingStatus], None] | None,
    ) -> None:
        self._model, self.prompts, self._seed, self._began = model, prompts, seed, began
        self._on_progress = on_progress or (lambda status: None)
        self._is_cpu, self.status = jax.default_backend() == "cpu", TrainingStatus()
        self._dtype = jnp.dtype(jnp.float32 if self._is_cpu else jnp.bfloat16)
        fitting = 0 if self._is_cpu else _GPU_TOKENS // prompts.length // _FEWEST_TEXTS * _FEWEST_TEXTS
        self._rows = min(max(fitting, _FEWEST_TEXTS), _MOST_TEXTS)
        self.teacher = Teacher(model, self._rows, prompts.length, self._dtype)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _update(self, **changes: Any) -> None:
        self.status = replace(self.status, seconds=self._seconds, **changes)

    def _resume(self, notes: dict[str, Any]) -> None:
        self._began -= notes["seconds"] - self.status.seconds
        self.status = TrainingStatus(**notes)

    def write(self, folder: Folder, deadline: float, most: float, engine: str) -> Corpus:
        corpus = Corpus()
        if saved := folder.read("texts"):
            corpus = Corpus.of(saved[0])
            self._resume(saved[1])
        if self.status.is_written:
            return corpus
        folder.discard("state")  # which is of no use without the texts that chose its vocabulary

        def save() -> None:
            self._update(texts=len(corpus.training), tokens=corpus.answer_tokens)
            folder.write("texts", corpus.arrays(), asdict(self.status))

        writer, report, keep = (
            Writer(corpus, self.prompts, self._rows, self._seed),
            _Every(_REPORT_SECONDS),
            _Every(_SAVE_SECONDS),
        )
        try:
            with contextlib.closing(writer.write(self._model, engine)) as requests:
                for _ in requests:
                    if writer.has_enough and (self._seconds >= deadline or len(corpus.training) >= most):
                        break
                    if report:
                        self._update(texts=len(corpus.training), tokens=corpus.answer_tokens)
                        self._on_progress(self.status)
                    if keep:
                        save()
            self._update(is_written=True)
        finally:
            save()
        self._on_progress(self.status)
        return corpus

    def distil(self, folder: Folder, corpus: Corpus, deadline: float, most: float, layers: int) -> None:
        name = getattr(getattr(self._model, "origin", None), "name", None)
        student = Student(self.teacher, corpus.training, layers, self._model.context, name, self._dtype)
        distiller, held_out = Distiller(student, _ANCHORS), corpus.held_out[: self._rows]
        parameters, constants = student.initial(self.teacher.read(corpus.training[: self._rows]), self._seed)
        state, judged = distiller.initial(parameters), self.teacher.read(held_out)
        if saved := folder.read("state"):
            structure = jax.tree.structure((state, constants.gains))
            state, gains = jax.tree.unflatten(structure, [saved[0][str(at)] for at in range(len(saved[0]))])
            constants = constants._replace(gains=gains)
            self._resume(saved[1])
        state, constants = jax.device_put((state, constants), judged.tokens.sharding)
        losses: list[jax.Array] = []

        def measure() -> None:
            loss = float(np.mean(jax.device_get(losses))) if losses else self.status.loss
            if loss is not None and not math.isfinite(loss):
                raise FloatingPointError(
                    "The loss is not finite: see that the model's layers give finite outputs."
                )
            losses.clear()
            self._update(
                loss=loss, tokens_per_round=distiller.tokens_per_round(state, constants, judged, held_out)
            )

        def publish() -> None:
            measure()
            folder.publish(student.config, student.tensors(state.parameters, constants))

        def save() -> None:
            publish()
            leaves = jax.device_get(jax.tree.leaves((state, constants.gains)))
            folder.write(
                "state", {str(at): np.asarray(leaf) for at, leaf in enumerate(leaves)}, asdict(self.status)
            )

        report, keep, batches = _Every(_REPORT_SECONDS), _Every(_SAVE_SECONDS), self._batches(corpus.training)
        is_compiled = False
        try:
            while self.status.progress < 1:
                status, batch, before = self.status, next(batches), self._seconds
                state, loss = distiller.step(
                    state, constants, batch, status.steps, status.progress, self._seed
                )
                # The device is one step ahead at most, so the clock is true and it never waits.
                jax.block_until_ready(losses[-1:])
                losses.append(loss)
                # A step gets the share of what is left of the schedule that it took of the time left.
                share = (self._seconds - before) / max(deadline - before, 1e-9) * is_compiled
                progress = max(status.progress + (1 - status.progress) * share, (status.steps + 1) / most)
                self._update(
                    steps=status.steps + 1, progress=1 if self._seconds >= deadline else min(progress, 1)
                )
                if self.status.progress < 1 and (report or not is_compiled):
                    (save if keep else measure)()
                    self._on_progress(self.status)
                is_compiled = True
        except KeyboardInterrupt:
            save()
            raise
        publish()
        self._on_progress(self.status)

    def _batches(self, texts: list[Text]) -> Iterator[Batch]:
        """The teacher reads each text once. If that fills the memory, the texts take turns in equal parts."""
        room = _CPU_BYTES if self._is_cpu else _MEMORY_SHARE * free_bytes()
        firsts = np.arange(0, len(texts), self._rows)
        parts = np.array_split(firsts, math.ceil(len(firsts) / max(room // self.teacher.batch_bytes, 1)))
        part, read = -1, dict[int, Batch]()
        while True:
            if (due := int(self.status.progress * len(parts))) != part:
                part, read = due, {}
            first = parts[part][self.status.steps % len(parts[part])]
            if first not in read:
                read[first] = self.teacher.read(texts[first : first + self._rows])
            yield read[first]
