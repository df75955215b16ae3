"""Renders a conversation so that all of it reaches the prompt, adapting it to the template if need be.

Templates drop in silence what they do not expect. So each rendering has a twin, in which every part
ends in a number of its own. A number that is missing from the twin's text names a dropped part.
"""

from __future__ import annotations

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ..errors import CheckpointError, ConversationError
from .adaptations import (
    ADAPTATIONS,
    CONTENT_AS_PARTS,
    Adaptation,
    Conversation,
    Json,
    calls_of,
    function_of,
    is_text_part,
    roles_with_several_names,
    with_function,
)
from .call_formats import call_format_in

Render = Callable[[Conversation], str]

# Digits, which no filter of a template changes.
_MARK = str(10**15 + secrets.randbelow(9 * 10**15))
_MARKS = re.compile(rf"{_MARK}(\d{{7}})")
_GREETING = [{"role": "user", "content": "Hello."}]
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
_MEDIA = ("image", "audio", "video", "file", "input_")


class _Part(NamedTuple):
    kind: str  # as in Adaptation.rescues
    path: str


class _Trial(NamedTuple):
    text: str = ""
    dropped: Collection[_Part] = ()
    error: CheckpointError | None = None

    @property
    def is_whole(self) -> bool:
        return not (self.error or self.dropped)


def render_whole(conversation: Conversation, render: Render, render_twin: Render) -> str:
    """The prompt, with as few adaptations as the template needs. Raises ConversationError if none will do."""
    _require_text(conversation.messages)
    if not all(function_of(call) for message in conversation.messages for call in calls_of(message)):
        return render(conversation)  # calls in a form of the template's own
    return _Fitting(conversation, render, render_twin).prompt()


class _Fitting:
    def __init__(self, conversation: Conversation, render: Render, render_twin: Render) -> None:
        self._given, self._render, self._render_twin = conversation, render, render_twin
        self._twin: _Twin | None = None

    def prompt(self) -> str:
        chosen: list[Adaptation] = []
        trials = [self._trial(chosen)]
        if not trials[0].is_whole:
            self._given = self._given._replace(call_format=self._call_format())
        while not trials[-1].is_whole:
            if (further := self._next(chosen, trials[-1])) is None:
                raise self._refusal(chosen, trials)
            chosen.append(further)
            trials.append(self._trial(chosen))
        # A template that raises gives no hint, so some were tried in vain.
        text = trials[-1].text
        for each in sorted(chosen[:-1], key=ADAPTATIONS.index, reverse=True):
            fewer = [other for other in chosen if other is not each]
            if (trial := self._trial(fewer)).is_whole:
                chosen, text = fewer, trial.text
        return text

    def _trial(self, chosen: list[Adaptation]) -> _Trial:
        try:
            text = self._render(_adapted(self._given, chosen))
        except CheckpointError as error:
            return _Trial(error=CheckpointError(str(error)))  # without the frames, which hold much text
        twin = self._twin = self._twin or _Twin(self._given)
        marked = twin.conversation._replace(call_format=self._given.call_format)
        try:
            return _Trial(text, twin.missing_from(self._render_twin(_adapted(marked, chosen))))
        except CheckpointError:  # it checks the very texts, such as a function's name, so it reads them
            return _Trial(text)

    def _next(self, chosen: list[Adaptation], trial: _Trial) -> Adaptation | None:
        kinds, current = {part.kind for part in trial.dropped}, _adapted(self._given, chosen)
        for each in ADAPTATIONS:
            may_help = each not in chosen and (trial.error or kinds.intersection(each.rescues))
            if may_help and _adapted(self._given, [*chosen, each]) != current:
                # A template that takes text would print a list as Python spells it.
                return None if each is CONTENT_AS_PARTS and self._takes_text() else each
        return None

    def _call_format(self) -> str | None:
        """From how the template announces a tool, whether it takes that as a variable or in a message."""
        messages = [{"role": "system", "content": "Hello.", "tools": "[]"}, *_GREETING]
        try:
            return call_format_in(self._render_twin(self._given._replace(messages=messages, tools=[_TOOL])))
        except CheckpointError:
            return None

    def _takes_text(self) -> bool:
        texts = [[{"role": "user", "content": text}] for text in "12"]
        try:
            return len({self._render(self._given._replace(messages=one, tools=None)) for one in texts}) > 1
        except CheckpointError:
            return False

    def _refusal(self, chosen: list[Adaptation], trials: list[_Trial]) -> CheckpointError:
        if dropped := min((trial.dropped for trial in trials if trial.dropped), key=len, default=None):
            return ConversationError(next(iter(dropped)).path, "the model's chat template leaves it out")

        def error_of(messages: list[Json], tools: Any) -> CheckpointError | None:
            try:
                self._render(_adapted(self._given._replace(messages=messages, tools=tools), chosen))
            except CheckpointError as error:
                return error
            return None

        def shortest_failing(
            name: str, items: list[Any], test: Callable[[list[Any]], Any]
        ) -> CheckpointError:
            at = bisect_left(range(1, len(items)), True, key=lambda count: bool(test(items[:count])))
            return ConversationError(f"{name}[{at}]", str(test(items[: at + 1])))

        messages, tools = self._given.messages, self._given.tools
        if not messages or error_of(_GREETING, None):  # no part is at fault
            return trials[0].error or CheckpointError()
        if isinstance(tools, list) and error_of(_GREETING, tools):
            return shortest_failing("tools", tools, lambda some: error_of(_GREETING, some))
        return shortest_failing("messages", messages, lambda some: error_of(some, tools))


def _adapted(conversation: Conversation, chosen: list[Adaptation]) -> Conversation:
    for each in sorted(chosen, key=lambda each: (each.stage, ADAPTATIONS.index(each))):
        conversation = each.apply(conversation)
    return conversation


class _Twin:
    """Reasoning is no part, since templates leave out that of earlier turns on purpose."""

    def __init__(self, given: Conversation) -> None:
        self._parts: list[_Part] = []
        self._named_roles = roles_with_several_names(given.messages)
        messages = [self._message(each, f"messages[{at}]") for at, each in enumerate(given.messages)]
        tools = given.tools
        if isinstance(tools, list):
            tools = [self._function(each, "function", f"tools[{at}]") for at, each in enumerate(tools)]
        self.conversation = given._replace(messages=messages, tools=tools)

    def missing_from(self, text: str) -> list[_Part]:
        found = set(map(int, _MARKS.findall(text)))
        return [part for number, part in enumerate(self._parts) if number not in found]

    def _mark(self, kind: str, path: str) -> str:
        self._parts.append(_Part(kind, path))
        return f"{_MARK}{len(self._parts) - 1:07}"

    def _message(self, message: Json, path: str) -> Json:
        role, marked = message["role"], dict(message)
        if content := message.get("content"):
            marked["content"] = self._content(content, role, f"{path}.content")
        if role in self._named_roles and message.get("name") and marked.get("content") != content:
            marked["name"] = f"{message['name']}{self._mark('name', f'{path}.name')}"
        if calls := calls_of(message):
            marked["tool_calls"] = [
                self._function(call, "call", f"{path}.tool_calls[{at}]") for at, call in enumerate(calls)
            ]
        return marked

    def _content(self, content: Any, role: str, path: str) -> Any:
        if isinstance(content, str):
            kept = "" if role == "assistant" else content  # a reply may be all reasoning
            return kept + self._mark(role, path) if content.strip() else content
        if isinstance(content, dict):
            return content | {"_": self._mark(role, path)}
        if not isinstance(content, list):
            return self._mark(role, path)
        if role in ("tool", "call") and not any(map(is_text_part, content)):
            return [*content, self._mark(role, path)]
        return [
            each | {"text": self._content(each["text"], role, f"{path}[{at}]")}
            if is_text_part(each)
            else each
            for at, each in enumerate(content)
        ]

    def _function(self, entry: Any, kind: str, path: str) -> Any:
        def marked(function: Json) -> Json:
            if kind == "call" and function.get("arguments"):  # so that a template can still look its name up
                return function | {"arguments": self._content(function["arguments"], kind, path)}
            return function | {"name": function["name"] + self._mark(kind, path)}

        return with_function(entry, marked)


def _require_text(messages: list[Json]) -> None:
    for at, message in enumerate(messages):
        content = message.get("content")
        for number, part in enumerate(content if isinstance(content, list) else ()):
            if (
                isinstance(part, dict)
                and str(part.get("type")).startswith(_MEDIA)
                and message["role"] != "tool"
            ):
                raise ConversationError(f"messages[{at}].content[{number}]", "the model reads only text")
