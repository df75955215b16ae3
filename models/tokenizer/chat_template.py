"""A checkpoint's chat template, rendered in Jinja's sandbox."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import CheckpointError, first_line
from ..loading.files import Files
from ..settings import Settings
from .call_formats import call_format_in
from .prompt_limit import PromptTooLong

Message = Mapping[str, Any]  # "role" and "content", and any more that a template reads, such as "tool_calls"
Join = Callable[[Iterable[str]], str]

_JOIN = "the join"  # a variable that no template can spell
_NAMED = "additional_chat_templates"  # the folder in which transformers 5 saves a template by its name


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any], tool_use: str | None = None) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._tool_use = None if tool_use is None else ChatTemplate(tool_use, special_tokens)

    @staticmethod
    def read(
        files: Files, tokenizer_config: Settings, special_tokens: Mapping[str, Any]
    ) -> ChatTemplate | None:
        source: Any = files.text("chat_template.jinja") or files.text(f"{_NAMED}/default.jinja")
        tool_use = files.text(f"{_NAMED}/tool_use.jinja")
        source = (
            source
            or tokenizer_config.values.get("chat_template")
            or files.settings("chat_template.json").values.get("chat_template")
            or tool_use
        )
        if not source:
            return None
        if isinstance(source, list):  # several templates, by name
            named = {str(each.get("name")): each.get("template") for each in source if isinstance(each, dict)}
            source, tool_use = named.get("default"), tool_use or named.get("tool_use")
        if not isinstance(source, str):
            tokenizer_config.refuse("chat_template", "text, or a list with a template named default")
        return ChatTemplate(source, special_tokens, tool_use if isinstance(tool_use, str) else None)

    def chosen_for(self, variables: Mapping[str, Any] | None) -> ChatTemplate:
        """A checkpoint may have a second template, for conversations with tools."""
        return self._tool_use if self._tool_use and variables and variables.get("tools") else self

    def reads(self, variable: str) -> bool:
        return variable in self._names

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None, join: Join = "".join
    ) -> str:
        """The conversation as the model expects it, ending where the assistant's reply begins.

        `join` gets the text as it is made, and so may end a rendering that has grown too long.
        """
        given = {"add_generation_prompt": True, **self._special_tokens, **checked_variables(variables)}
        chosen = self.chosen_for(given)
        with _naming_failures():
            text = join(chosen._compiled.generate(given | {_JOIN: join}, messages=messages))
        if unread := [name for name in variables or () if not chosen.reads(name)]:
            warnings.warn(f"The chat template never reads {', '.join(unread)}.", stacklevel=2)
        return text

    @cached_property
    def _names(self) -> set[str]:
        with _naming_failures():
            tree = self._compiled.environment.parse(self.source)
        names = {node.name for node in tree.find_all(jinja2.nodes.Name)}
        # Phi-4-mini's reads the tools from the system message, where an adaptation puts them.
        return names | {"tools"} if call_format_in(self.source) == "phi4-mini" else names

    @cached_property
    def _compiled(self) -> jinja2.Template:
        # Templates are written for transformers, so they get the options and helpers that it provides.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.source, globals=helpers | {"tools": None, "documents": None})


def checked_variables(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of a caller's chat_template_kwargs."""
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise TypeError(f"chat_template_kwargs must map names to values, but it is {variables!r}.")
    if "messages" in variables:
        raise ValueError("The chat template's messages are the conversation, so they cannot be set.")
    return dict(variables)


@contextmanager
def _naming_failures() -> Iterator[None]:
    try:
        yield
    except (PromptTooLong, CancelledError):
        raise
    except Exception as error:  # a template is a program, and can raise whatever Python can
        raise CheckpointError(f"The checkpoint's chat template failed ({first_line(error)}).") from None


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


@jinja2.pass_context
def _to_json(context: jinja2.runtime.Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    if encoder.indent is None:
        return encoder.encode(value)
    return str(context[_JOIN](encoder.iterencode(value)))  # indenting deep values multiplies their size
