"""A body's prompt as tokens. Whatever is wrong with it is refused under its field's name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jax_mpk.generation.checks import checked_tokens
from jax_mpk.generation.prompts import Encoded, encoded
from jax_mpk.generation.served import Served, require_tokenizer
from jax_mpk.generation.step import shapes_of
from jax_mpk.models import CheckpointError
from jax_mpk.models.errors import ConversationError
from jax_mpk.models.tokenizer.chat_template import checked_variables
from jax_mpk.models.tokenizer.prompt_limit import PromptLimit, PromptTooLong

from .conversation import conversation_of, read_by
from .errors import ApiError, invalid, too_long, unsupported
from .protocols import ChatBody, MessagesBody


class Prompts:
    """`preset` has the server's own variables for the chat template."""

    def __init__(self, model: Served, name: str, preset: Mapping[str, Any] | None) -> None:
        self._model = shapes_of(model)  # or the server would keep the weights that an update replaces
        self.name, self.tokenizer = name, require_tokenizer(model)
        self._preset = checked_variables(preset)
        if self._preset:
            if self.tokenizer.template is None:
                raise ValueError("Variables for the chat template were given, but the model has no template.")
            read_by(self.tokenizer.template, self._preset)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has only the model {self.name!r}, not {name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def chat(self, body: ChatBody, limit: PromptLimit) -> Encoded:
        if body.continue_final_message and body.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot go with add_generation_prompt")
        with _naming("messages", limit):
            messages, variables = conversation_of(body, self.tokenizer, self._preset)
            tokens = self.tokenizer.encode_chat(
                messages,
                variables,
                limit=limit,
                add_generation_prompt=body.add_generation_prompt is not False,
                continue_final_message=body.continue_final_message,
            )
            return self._prompt("messages", tokens, limit)._replace(is_templated=True)

    def text(self, given: str | list[int], add_special_tokens: bool, limit: PromptLimit) -> Encoded:
        tokens = self.encode(given, add_special_tokens, limit) if isinstance(given, str) else given
        with _naming("prompt", limit):
            return self._prompt("prompt", tokens, limit)

    def encode(self, text: str, add_special_tokens: bool, limit: PromptLimit) -> list[int]:
        with _naming("prompt", limit):
            tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, limit=limit)
        return _within("prompt", tokens, limit)

    def checked(self, param: str, tokens: list[int], limit: PromptLimit) -> list[int]:
        with _naming(param, limit):
            return checked_tokens(_within(param, tokens, limit), self._model.vocabulary)

    def without_idle_effort(self, body: MessagesBody) -> dict[str, Any]:
        """Claude Code spells out the API's default effort, which asks nothing of a model with only one."""
        template = self.tokenizer.template
        has_efforts = template and template.chosen_for({"tools": body.tools}).reads("reasoning_effort")
        return {"reasoning_effort": None} if body.output_config.effort == "high" and not has_efforts else {}

    def _prompt(self, param: str, tokens: list[int], limit: PromptLimit) -> Encoded:
        return encoded(self._model, _within(param, tokens, limit), True, {})


def _within(param: str, tokens: list[int], limit: PromptLimit) -> list[int]:
    if len(tokens) > limit.tokens:
        raise too_long(param, f"{len(tokens):,} tokens", limit.tokens)
    return tokens


@contextmanager
def _naming(param: str, limit: PromptLimit) -> Iterator[None]:
    try:
        yield
    except PromptTooLong as error:
        raise too_long(param, f"at least {error.least_tokens:,} tokens", limit.tokens) from None
    except ConversationError as error:
        raise unsupported(error.part, error.problem) from None
    except (ValueError, CheckpointError, RecursionError) as error:
        raise invalid(param, str(error)) from None
