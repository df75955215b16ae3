"""A conversation that keeps its cache between turns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax_mpk.models import CheckpointError

from .batches import Phase, complete
from .checks import positive
from .config import RunOptions, split_options, takes
from .output.channels import opens_channels
from .output.detokenizer import end_of
from .request import Completion, Request
from .request_options import TextOptions
from .sampling import Sampling
from .served import Served, require_served, require_tokenizer
from .text import bucket, fitted_engine


class Chat:
    """Renders the whole conversation on each turn, and feeds the model only what its cache lacks.

    The cache starts with capacity slots. A conversation that outgrows it is recomputed in a larger one.
    The other options are those of generate.
    """

    @takes(TextOptions, Sampling, RunOptions)
    def __init__(
        self,
        model: Served,
        *,
        system: str | None = None,
        max_tokens: int = 512,
        capacity: int = 2048,
        **options: Any,
    ) -> None:
        require_served(model)
        self._model = model
        asked, sampling, self._engine_options = split_options(
            options | {"max_tokens": max_tokens}, TextOptions, Sampling, RunOptions
        )
        self._engine = fitted_engine(model, 1, max(2, positive("capacity", capacity)), self._engine_options)
        if require_tokenizer(model).template is None:
            raise CheckpointError("The checkpoint has no chat template: use generate, or an instruct model.")
        self._options: dict[str, Any] = vars(asked) | vars(sampling)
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

        If the answer is bound, or the model writes in channels as gpt-oss does, the text has no reasoning.
        """
        if not isinstance(message, str):
            raise TypeError(f"A message must be text, not {type(message).__name__}.")
        messages = [*self.messages, {"role": "user", "content": message}]
        request = Request(self._model, messages, **self._options)
        needed = min(len(request.prompt) + request.max_tokens, self._model.context)
        if needed > self._engine.context and len(request.prompt) < needed:  # or it is about to be refused
            self._engine.release()
            self._engine = fitted_engine(self._model, 1, bucket(needed), self._engine_options)
        if request.constraint.matcher or opens_channels(
            end_of(require_tokenizer(self._model), request.prompt)
        ):
            reply = self._complete_in_parts(request, on_text, on_reasoning, on_phase)
        else:
            show = None if on_text is None else lambda row, piece: on_text(piece)
            [reply] = complete(self._engine, [request], show, on_phase)
        self.messages = [*messages, {"role": "assistant", "content": reply.text}]
        return reply

    def _complete_in_parts(
        self,
        request: Request,
        on_text: Callable[[str], None] | None,
        on_reasoning: Callable[[str], None] | None,
        on_phase: Callable[[Phase], None] | None,
    ) -> Completion:
        assert request.reply_format
        splitter, reasoned, answered = request.reply_format.splitter(), list[str](), list[str]()

        def show(piece: str, is_last: bool = False) -> None:
            reasoning, answer, _ = splitter.push(piece, is_last)
            reasoned.append(reasoning)
            answered.append(answer)
            for listener, text in ((on_reasoning, reasoning), (on_text, answer)):
                if listener and text:
                    listener(text)

        [reply] = complete(self._engine, [request], lambda row, piece: show(piece), on_phase)
        show("", is_last=True)
        return replace(reply, text="".join(answered), reasoning="".join(reasoned))

    def reset(self) -> None:
        """Forgets everything but the system message."""
        self.messages = list(self._opening)
