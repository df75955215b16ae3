"""Texts that a model writes itself: it finishes a prompt, and then answers it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jax_mpk.generation import Engine, Request, Served

from .prompts import Prompts, Tokens

_ANSWERS = 4  # to each of the user's prompts. The first is greedy
_SAMPLED_SHARE = 1 / 3  # of the answers to the model's own
_ANSWER_TEMPERATURE, _PROMPT_TEMPERATURE = 0.8, 0.9
_PROMPT_TOKENS = 80
_QUEUED_BATCHES = 4  # so that the engine stays full while the oldest request is awaited


class Text(NamedTuple):
    tokens: np.ndarray
    prompt_length: int

    @property
    def prompt(self) -> Tokens:
        return tuple(self.tokens[: self.prompt_length].tolist())

    @property
    def answer(self) -> np.ndarray:
        return self.tokens[self.prompt_length :]


@dataclass
class Corpus:
    training: list[Text] = field(default_factory=list)
    held_out: list[Text] = field(default_factory=list)  # greedy answers to prompts that no other text has
    answer_tokens: int = 0  # in the texts for training

    def add(self, text: Text, is_held_out: bool) -> None:
        (self.held_out if is_held_out else self.training).append(text)
        self.answer_tokens += 0 if is_held_out else len(text.answer)

    def arrays(self) -> dict[str, np.ndarray]:
        texts = self.held_out + self.training
        rows = [
            (len(text.tokens), text.prompt_length, at < len(self.held_out)) for at, text in enumerate(texts)
        ]
        tokens = np.concatenate([np.zeros(0, np.int32), *(text.tokens for text in texts)])
        return {"tokens": tokens, "texts": np.array(rows, np.int32).reshape(-1, 3)}

    @staticmethod
    def of(arrays: Mapping[str, np.ndarray]) -> Corpus:
        corpus, start = Corpus(), 0
        for length, prompt_length, is_held_out in arrays["texts"].tolist():
            corpus.add(Text(arrays["tokens"][start : start + length], prompt_length), is_held_out)
            start += length
        return corpus


def padded(texts: Sequence[Text], rows: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens [rows, length], and the lengths of the prompts and of the texts. Too few texts are repeated."""
    tokens, texts = np.zeros((rows, length), np.int32), [texts[row % len(texts)] for row in range(rows)]
    for row, text in zip(tokens, texts, strict=True):
        row[: len(text.tokens)] = text.tokens
    lengths = np.array([(text.prompt_length, len(text.tokens)) for text in texts], np.int32)
    return tokens, lengths[:, 0], lengths[:, 1]


class _Job(NamedTuple):
    request: Request
    prompt: Tokens
    is_answer: bool


class Writer:
    """Adds to a corpus, and goes on from whatever that holds."""

    def __init__(self, corpus: Corpus, prompts: Prompts, most_held_out: int, seed: int) -> None:
        self._corpus, self._prompts = corpus, prompts
        self._generator = np.random.default_rng([seed, len(corpus.training)])
        self._asked = Counter(text.prompt for text in corpus.held_out + corpus.training)
        given = prompts.given[: min(most_held_out, len(prompts.given) // 10)]
        self._held_out = {*given, *(text.prompt for text in corpus.held_out)}
        self._held_out_count = len(given) or most_held_out
        self._waiting = deque(
            prompt
            for turn in range(_ANSWERS)
            for prompt in prompts.given
            if self._asked[prompt] <= turn and not (turn and prompt in self._held_out)
        )

    @property
    def has_enough(self) -> bool:
        """To train on and to judge by, however little time there is."""
        return len(self._corpus.held_out) >= self._held_out_count and bool(self._corpus.training)

    def write(self, model: Served, engine_name: str) -> Generator[None]:
        """Yields after each step and each request, for ever. Closing it gives the engine's memory back."""
        engine = Engine(_mute(model), context=self._prompts.length, batch_sizes=(), engine=engine_name)
        jobs: deque[_Job] = deque()
        try:
            while True:
                while len(jobs) < _QUEUED_BATCHES * engine.max_batch:
                    jobs.append(
                        self._answer(engine, self._waiting.popleft())
                        if self._waiting
                        else self._invent(engine)
                    )
                while not jobs[0].request.is_done:
                    engine.step()
                    yield
                request, prompt, is_answer = jobs.popleft()
                tokens = (*prompt, *request.result().tokens)
                if is_answer:
                    self._corpus.add(Text(np.array(tokens, np.int32), len(prompt)), prompt in self._held_out)
                elif (prompt := tokens + self._prompts.closing) not in self._held_out:
                    if len(self._held_out) < self._held_out_count and not self._asked[prompt]:
                        self._held_out.add(prompt)
                    jobs.append(self._answer(engine, prompt, self._generator.random() < _SAMPLED_SHARE))
                yield
        finally:
            for job in jobs:
                job.request.cancel()
            engine.release()

    def _invent(self, engine: Engine) -> _Job:
        _, openings, closing, length = self._prompts
        opening = openings[self._generator.integers(len(openings))]
        most = min(_PROMPT_TOKENS, (length - len(opening) - len(closing)) // 3)
        return _Job(self._submit(engine, opening, most, _PROMPT_TEMPERATURE), opening, False)

    def _answer(self, engine: Engine, prompt: Tokens, is_sampled: bool = False) -> _Job:
        is_sampled = (is_sampled or self._asked[prompt] > 0) and prompt not in self._held_out
        self._asked[prompt] += 1
        most = self._prompts.length - len(prompt)
        return _Job(self._submit(engine, prompt, most, _ANSWER_TEMPERATURE * is_sampled), prompt, True)

    def _submit(self, engine: Engine, prompt: Tokens, most: int, temperature: float) -> Request:
        seed = int(self._generator.integers(2**31))
        return engine.submit(list(prompt), max_tokens=most, temperature=temperature, seed=seed)


def _mute(model: Any) -> Served:
    """Without its tokenizer, since the host would spend longer on text than the device on tokens."""
    if isinstance(model, nnx.Module) and "tokenizer" in vars(model):
        model = nnx.clone(model)
        model.tokenizer = None
    return model
