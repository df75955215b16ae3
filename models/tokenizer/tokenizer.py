"""Text to tokens and back, as a checkpoint defines it."""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers

from ..errors import CheckpointError, ConversationError, first_line
from ..loading.files import Files
from .adaptations import Conversation
from .chat_template import ChatTemplate, Message, checked_variables
from .control_tokens import ControlTokens, encoding_of
from .declarations import TokenizerSettings
from .fitting import Render, render_whole
from .prompt_limit import NO_LIMIT, PromptLimit, TokenCounter

# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from 256 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
_END = str(10**20 + secrets.randbelow(9 * 10**20))  # digits, which no filter of a template changes


class Tokenizer:
    def __init__(
        self, inner: tokenizers.Tokenizer, template: ChatTemplate | None = None, end_text: str | None = None
    ) -> None:
        inner.no_truncation()  # tokenizer.json keeps whatever limits the last training run set
        inner.no_padding()
        self._inner = inner
        self.template = template
        self.end_token: int | None = inner.token_to_id(end_text) if end_text else None
        self._end_text, self._controls = end_text, ControlTokens(inner)
        self._counter = TokenCounter(inner, self._controls)

    @staticmethod
    def of(given: Any) -> Tokenizer:
        """From `tokenizers`, or from transformers with its chat template. The caller's own is not changed."""
        if isinstance(given, Tokenizer):
            return given
        inner = getattr(given, "backend_tokenizer", given)
        if not isinstance(inner, tokenizers.Tokenizer):
            raise TypeError(
                "Expected a tokenizer from `tokenizers`, or a fast one from transformers, "
                f"not {type(given).__name__}."
            )
        special, source = getattr(given, "special_tokens_map", {}), getattr(given, "chat_template", None)
        named = source if isinstance(source, Mapping) else {"default": source}
        source = named.get("default") or named.get("tool_use")
        template = ChatTemplate(source, dict(special), named.get("tool_use")) if source else None
        return Tokenizer(tokenizers.Tokenizer.from_str(inner.to_str()), template, special.get("eos_token"))

    @staticmethod
    def read(files: Files) -> Tokenizer | None:
        """The checkpoint's tokenizer, or None if it has no tokenizer.json."""
        definition = files.text("tokenizer.json")
        if definition is None:
            return None
        try:
            inner = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(
                f"tokenizer.json of {files.name} is truncated or damaged ({first_line(error)})."
            ) from None
        settings = TokenizerSettings(files, inner)
        settings.apply()
        special = settings.template_variables()
        return Tokenizer(inner, ChatTemplate.read(files, settings.config, special), special.get("eos_token"))

    def encode(
        self, text: str, *, limit: PromptLimit = NO_LIMIT, add_special_tokens: bool = True
    ) -> list[int]:
        """Tokens of raw text, after any start token that the model expects."""
        text = self._counter.join([_valid_unicode(text)], limit)
        return list(encoding_of(self._inner, text, add_special_tokens).ids)

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        """The text of tokens. keep_special spells out control tokens, such as the markers of reasoning."""
        return str(self._inner.decode(list(tokens), skip_special_tokens=not keep_special))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be only part of a character."""
        once, twice = (self.decode([token] * count, keep_special=True) for count in (1, 2))
        if "\ufffd" in once and (piece := self._inner.id_to_token(token)):
            if fallback := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF for letter in piece):
                return bytes(_BYTE_OF[letter] for letter in piece)
        return twice[len(once) :].encode()  # a decoder may strip the space from the first

    def as_text(self, value: Any) -> Any:
        """A copy of a variable for encode_chat, in whose strings no spelling means a control token."""
        if isinstance(value, str):
            return self._controls.hide(_valid_unicode(value))
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(each) for key, each in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list | tuple) else value

    def warm_up(self) -> None:
        """Does now the slow work that some later text would need."""
        self._controls.warm_up()
        self._counter.warm_up()

    def encode_chat(
        self,
        messages: Sequence[Message],
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        limit: PromptLimit = NO_LIMIT,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Tokens of a conversation. A message that spells a control token does not get to use it.

        The assistant's messages keep the markers that the model wrote, but for those that end a turn.
        Every part reaches the prompt, in a form that the template takes, or ConversationError names it.
        With continue_final_message, the prompt ends where the last message's text does.
        """
        if self.template is None:
            raise CheckpointError("The checkpoint has no chat template, so it can only continue raw text.")
        variables = checked_variables(chat_template_kwargs)
        template, hidden = self.template.chosen_for(variables), self.as_text(list(messages))
        if (continue_final_message or not add_generation_prompt) and template.reads("add_generation_prompt"):
            variables["add_generation_prompt"] = False
        given = Conversation(
            hidden, variables.get("tools") if template.reads("tools") else None, self.as_text
        )

        def render(conversation: Conversation, tokens: float) -> str:
            tools = {"tools": conversation.tools} if template.reads("tools") else {}
            join = partial(self._counter.join, limit=limit._replace(tokens=tokens))
            return template.render(conversation.messages, variables | tools, join)

        marked = {
            at: content
            for at, message in enumerate(messages)
            if message["role"] == "assistant"
            and isinstance(content := message.get("content"), str)
            and self._controls.spelled_in(content)
        }
        turn_markers = self._turn_markers(given, partial(render, tokens=4 * limit.tokens)) if marked else None
        for at, reply in marked.items():
            hidden[at]["content"] = self._controls.hide(reply, turn_markers)
        last = f"messages[{len(hidden) - 1}].content"
        if continue_final_message:
            _end_with_mark(hidden[-1], last)
        try:
            text = render_whole(given, partial(render, tokens=limit.tokens), partial(render, tokens=math.inf))
        except ConversationError as error:  # it may quote a message, which must read as it was written
            raise ConversationError(error.part, self._controls.reveal(error.problem)) from None
        except CheckpointError as error:
            raise CheckpointError(self._controls.reveal(str(error))) from None
        if continue_final_message:
            if _END not in text:
                raise ConversationError(last, "the chat template does not show it, so it cannot be continued")
            text = text.rpartition(_END)[0]
        return self._controls.encode(_valid_unicode(text))

    def definition(self) -> str:
        """As in tokenizer.json."""
        return str(self._inner.to_str())

    @property
    def size(self) -> int:
        return int(self._inner.get_vocab_size())

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spellings of those that `decode` leaves out, by id."""
        added = self._inner.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    @property
    def special_spellings(self) -> re.Pattern[str]:
        return self._controls.spellings

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id, but for the few that were added after training."""
        return dict(self._inner.get_vocab(with_added_tokens=False))

    @property
    def added_tokens(self) -> list[int]:
        """The ids of those few, such as the markers of turns."""
        return sorted(self._inner.get_added_tokens_decoder())

    def _turn_markers(self, conversation: Conversation, render: Render) -> set[str] | None:
        """The control tokens with which a reply could forge a turn: those between it and the next message.

        None, which stands for all of them, if the template does not take the conversation as it is.
        """
        reply, other = "\x01", "\x02"
        outline = [
            {**each, "content": reply if each["role"] == "assistant" else other}
            for each in conversation.messages
        ]
        try:
            gaps = re.findall(f"{reply}([^{reply}{other}]*)", render(conversation._replace(messages=outline)))
        except CheckpointError:
            return None
        return self._controls.spelled_in(" ".join([*gaps, self._end_text or ""]))


def _end_with_mark(message: dict[str, Any], part: str) -> None:
    content = message.get("content")
    holder, key = (content[-1], "text") if isinstance(content, list) and content else (message, "content")
    if not (isinstance(holder, dict) and isinstance(holder.get(key), str)):
        raise ConversationError(part, "only text can be continued")
    holder[key] += _END


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The text is not valid Unicode at character {error.start}: pass UTF-8.") from None
    return text
