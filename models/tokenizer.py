"""Text to tokens and back, as a checkpoint defines it."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from functools import cached_property

import tokenizers

from .chat_template import ChatTemplate, Message
from .errors import CheckpointError, first_line
from .files import Files
from .settings import Settings


class Tokenizer:
    def __init__(
        self, inner: tokenizers.Tokenizer, template: ChatTemplate | None = None, end_text: str | None = None
    ) -> None:
        inner.no_truncation()  # tokenizer.json keeps whatever limits the last training run set
        inner.no_padding()
        self._inner = inner
        self.template = template
        self.end_token: int | None = inner.token_to_id(end_text) if end_text else None
        added = inner.get_added_tokens_decoder()
        self._controls = {token.content: index for index, token in added.items() if token.special}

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
        config = files.settings("tokenizer_config.json")
        special = _named_tokens(files.settings("special_tokens_map.json")) | _named_tokens(config)
        return Tokenizer(inner, ChatTemplate.read(files, config, special), special.get("eos_token"))

    def encode(self, text: str) -> list[int]:
        """Tokens of raw text, after any start token that the model expects."""
        return list(self._inner.encode(_valid_unicode(text)).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of tokens, without control tokens."""
        return str(self._inner.decode(list(tokens), skip_special_tokens=True))

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Tokens of a conversation. A message that spells a control token does not get to use it."""
        if self.template is None:
            raise CheckpointError("The checkpoint has no chat template, so it can only continue raw text.")
        spelled = sorted(self._controls, key=len, reverse=True)
        control = re.compile("(" + ("|".join(map(re.escape, spelled)) or "(?!)") + ")")
        # The mark breaks up each such spelling, so that only the template's own are found below.
        mark = secrets.token_hex(16)

        def marked(content: str) -> str:
            return control.sub(lambda found: mark.join(found[0]), _valid_unicode(content))

        text = self.template.render(
            [{**message, "content": marked(message["content"])} for message in messages]
        )
        if mark not in text:
            return list(self._inner.encode(text, add_special_tokens=False).ids)
        tokens: list[int] = []
        for part in control.split(text):
            if part in self._controls:
                tokens.append(self._controls[part])
            else:
                tokens += self._literal.encode(part.replace(mark, ""), add_special_tokens=False).ids
        return tokens

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id, but for the few that were added after training."""
        return dict(self._inner.get_vocab(with_added_tokens=False))

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A copy that reads the spellings of control tokens as ordinary text."""
        copy = tokenizers.Tokenizer.from_str(self._inner.to_str())
        copy.encode_special_tokens = True
        return copy


def _named_tokens(settings: Settings) -> dict[str, str]:
    """bos_token, eos_token and the like. Older files wrap each in an object."""
    values = {key: value for key, value in settings.values.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in values.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The text is not valid Unicode at character {error.start}: pass UTF-8.") from None
    return text
