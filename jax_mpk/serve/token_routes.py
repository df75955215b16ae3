"""The routes that need only the tokenizer. Each gives its answer as JSON, and runs off the event loop."""

from __future__ import annotations

from functools import cached_property

from jax_mpk.models.tokenizer.prompt_limit import PromptLimit

from .errors import invalid, to_json
from .prompts import Prompts
from .protocols import ChatBody, DetokenizeBody, MessagesBody, TokenizeBody
from .protocols.base import fields_of
from .workers import Work

_MOST_TOKENS = 1 << 18  # clients count a text to learn whether it fits, so it may well exceed the context


class TokenRoutes:
    def __init__(self, prompts: Prompts, context: int) -> None:
        self._prompts, self._context, self._most = prompts, context, max(_MOST_TOKENS, context)

    def tokenize(self, work: Work) -> str:
        fields, limit = fields_of(work.data), PromptLimit(self._most, work.cancelled)
        if not isinstance(spells := fields.pop("return_token_strs", None), bool | None):
            raise invalid("return_token_strs", "it must be true or false")
        body = (TokenizeBody if fields.get("messages") is None else ChatBody).of(fields, limit)
        self._prompts.require_model(body.model)
        if isinstance(body, ChatBody):
            tokens = self._prompts.chat(body, limit).tokens
        else:
            tokens = self._prompts.encode(body.prompt, body.add_special_tokens, limit)
        pieces = [self._pieces[token] for token in tokens] if spells else None
        return to_json(
            {"count": len(tokens), "max_model_len": self._context, "tokens": tokens, "token_strs": pieces}
        )

    def detokenize(self, work: Work) -> str:
        body = DetokenizeBody.parse(work.data, limit := PromptLimit(self._most, work.cancelled))
        self._prompts.require_model(body.model)
        tokens = self._prompts.checked("tokens", body.tokens, limit)
        return to_json({"prompt": self._prompts.tokenizer.decode(tokens, keep_special=True)})

    def count_tokens(self, work: Work) -> str:
        body = MessagesBody.parse(work.data, limit := PromptLimit(self._most, work.cancelled))
        self._prompts.require_model(body.model)
        with body.as_chat(limit, **self._prompts.without_idle_effort(body)) as chat:
            return to_json({"input_tokens": len(self._prompts.chat(chat, limit).tokens)})

    @cached_property
    def _pieces(self) -> dict[int, str]:
        """As the vocabulary spells them."""
        tokenizer = self._prompts.tokenizer
        added = {token: tokenizer.decode([token], keep_special=True) for token in tokenizer.added_tokens}
        return added | {token: piece for piece, token in tokenizer.vocabulary.items()}
