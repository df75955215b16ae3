"""Samples for a policy gradient, as arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from .prompts import as_list
from .request import Completion


@dataclass(frozen=True, eq=False)
class Rollouts:
    """A row for each sample, with a prompt's side by side. A text's stop token counts as its last."""

    tokens: np.ndarray  # int32 [rows, max_tokens], padded on the right
    mask: np.ndarray  # bool, true but in the padding
    logprobs: np.ndarray  # float32, 0 in the padding
    lengths: np.ndarray  # int32 [rows]
    completions: list[Completion] = field(repr=False)

    @staticmethod
    def of(completions: list[Completion], width: int, pad: int) -> Rollouts:
        shape = len(completions), width
        tokens, logprobs = np.full(shape, pad, np.int32), np.zeros(shape, np.float32)
        lengths = np.zeros(len(completions), np.int32)
        for row, completion in enumerate(completions):
            assert completion.logprob_columns
            count, stop = len(completion.tokens), completion.stop_logprob
            tokens[row, :count], logprobs[row, :count] = completion.tokens, completion.logprob_columns.values
            if stop:
                tokens[row, count], logprobs[row, count] = stop.token, stop.logprob
            lengths[row] = count + bool(stop)
        return Rollouts(tokens, np.arange(width) < lengths[:, None], logprobs, lengths, completions)


def listed_prompts(prompts: Any, mask: Any) -> Sequence[Any]:
    if mask is not None:
        tokens, mask = np.asarray(prompts), np.asarray(mask)
        if tokens.ndim != 2 or tokens.shape != mask.shape:
            shapes = f"{list(tokens.shape)} and {list(mask.shape)}"
            raise ValueError(f"prompts and prompt_mask must both be [prompts, tokens], not {shapes}.")
        return [row[kept != 0].tolist() for row, kept in zip(tokens, mask, strict=True)]
    listed = as_list(prompts)
    if not isinstance(listed, list) or any(isinstance(each, int) for each in listed[:1]):
        raise TypeError("prompts must be a list of prompts, or an array with a row for each.")
    return list(map(as_list, listed))


@contextmanager
def progress_bar(total: int, is_shown: bool | None) -> Iterator[Callable[[], None]]:
    """Gives what counts a finished sample. By default it shows only in a terminal."""
    if not (sys.stderr.isatty() if is_shown is None else is_shown):
        yield lambda: None
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=is_shown is None) as bar:
        task = bar.add_task("Sampling", total=total)
        yield lambda: bar.advance(task)
