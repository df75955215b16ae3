"""A conversation that keeps its cache between turns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from jax_mpk.models import CheckpointError
from jax_mpk.models.tokenizer.chat_template import checked_variables

from .checks import positive
from .config import RunOptions, split_options, takes
from .output.channels import ChannelSplitter, opens_channels
from .output.detokenizer import end_of
from .request import Completion, Request
from .sampling import Sampling
from .served import Served, require_served, require_tokenizer
from .text import Phase, bucket, complete, fitted_engine


class Chat:
    """Renders the whole conversation on each turn, and feeds the model only what its cache lacks.

    The cache starts with capacity slots. A conversation that outgrows it is recomputed in a larger one.
    The other options are those of generate.
    """

    @takes(Sampling, RunOptions)
    def __init__(
        self,
        model: Served,
        *,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int = 512,
        stop: str | Iterable[str] | None = None,
        logprobs: int | None = None,
        capacity: int = 2048,
        **options: Any,
    ) -> None:
        require_served(model)
        self._model = model
        sampling, self._engine_options = split_options(options, Sampling, RunOptions)
        self._engine = fitted_engine(model, 1, max(2, positive("capacity", capacity)), self._engine_options)
        if require_tokenizer(model).template is None:
            raise CheckpointError("The checkpoint has no chat template: use generate, or an instruct model.")
        self._options: dict[str, Any] = vars(sampling) | {
            "max_tokens": max_tokens,
            "stop": stop if stop is None or isinstance(stop, str) else list(stop),
            "logprobs": logprobs,
            "chat_template_kwargs": checked_variables(chat_template_kwargs),
        }
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[dict[str, str]] = list(self._opening)

    def send(
        self,
        message: str,
        *,
        on_text: Callable[[str], None] | None = None,
        on_phase: Callable[[Phase], None] | None = None,
        on_reasoning: Callable[[str], None] | None = None,
    ) -> Completion:
        """The model's reply. A turn that raises leaves the conversation as it was.

        Where a model writes in channels, as gpt-oss does, the text is its answer, without its reasoning.
        """
        if not isinstance(message, str):
            raise TypeError(f"A message must be text, not {type(message).__name__}.")
        messages = [*self.messages, {"role": "user", "content": message}]
        request = Request(self._model, messages, **self._options)
        needed = min(len(request.prompt) + request.max_tokens, self._model.context)
        if needed > self._engine.context and len(request.prompt) < needed:  # or it is about to be refused
            self._engine.release()
            self._engine = fitted_engine(self._model, 1, bucket(needed), self._engine_options)
        if opens_channels(end_of(require_tokenizer(self._model), request.prompt)):
            reply = self._complete_in_channels(request, on_text, on_reasoning, on_phase)
        else:
            show = None if on_text is None else lambda row, piece: on_text(piece)
            [reply] = complete(self._engine, [request], show, on_phase)
        self.messages = [*messages, {"role": "assistant", "content": reply.text}]
        return reply

    def _complete_in_channels(
        self,
        request: Request,
        on_text: Callable[[str], None] | None,
        on_reasoning: Callable[[str], None] | None,
        on_phase: Callable[[Phase], None] | None,
    ) -> Completion:
        splitter = ChannelSplitter()

        def show(piece: str, is_last: bool = False) -> None:
            reasoning, answer, _ = splitter.push(piece, is_last)
            for listener, text in ((on_reasoning, reasoning), (on_text, answer)):
                if listener and text:
                    listener(text)

        [reply] = complete(self._engine, [request], lambda row, piece: show(piece), on_phase)
        show("", is_last=True)
        whole = ChannelSplitter().push(reply.text, is_last=True)
        return replace(reply, text=whole.answer, reasoning=whole.reasoning)

    def reset(self) -> None:
        """Forgets everything but the system message."""
        self.messages = list(self._opening)
