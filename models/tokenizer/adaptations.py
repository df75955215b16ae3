"""Other ways to spell a conversation, for a chat template that refuses or drops a part of it.

Each keeps every text, and returns an equal conversation if it has nothing to change.
"""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from .call_formats import as_json, written_calls

Json = dict[str, Any]

_INSTRUCTIONS = ("system", "developer")
_BLANK = " "  # the content of a turn that only keeps the roles alternating: some templates refuse ""


class Conversation(NamedTuple):
    messages: list[Json]
    tools: Any
    as_text: Callable[[Any], Any]  # for what an adaptation decodes, which might spell a control token
    call_format: str | None = None


class Adaptation(NamedTuple):
    apply: Callable[[Conversation], Conversation]
    rescues: Collection[str]  # the kinds of dropped part that it may bring back: roles, "call" or "name"
    stage: int = 0  # a later stage tidies up after the earlier ones


def calls_of(message: Json) -> list[Json]:
    return message.get("tool_calls") or []


def function_of(entry: Any) -> Json | None:
    """Of a call or a tool. transformers also takes one without the wrapper."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def with_function(entry: Any, change: Callable[[Json], Json]) -> Any:
    if (function := function_of(entry)) is None:
        return entry
    return change(function) if function is entry else entry | {"function": change(function)}


def with_calls(message: Json, change: Callable[[Json], Json]) -> Json:
    calls = [with_function(call, change) for call in calls_of(message)]
    return message | {"tool_calls": calls} if calls else message


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def roles_with_several_names(messages: list[Json]) -> set[str]:
    """There a name tells speakers apart. Elsewhere it is a label, as an id is."""
    names = defaultdict(set)
    for message in messages:
        if isinstance(message.get("name"), str) and message["role"] != "tool":
            names[message["role"]].add(message["name"])
    return {role for role in names if len(names[role]) > 1}


def _text(message: Json) -> str:
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(map(is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    return as_json(content)


def _joined(messages: Iterable[Json]) -> str:
    return "\n\n".join(filter(None, map(_text, messages)))


def _without(message: Json, *keys: str) -> Json:
    return {key: value for key, value in message.items() if key not in keys}


def _answered_calls(messages: list[Json]) -> dict[int, tuple[int, int]]:
    """For a result's index, those of its call's message and of the call. Ids decide, or else the order."""
    answered: dict[int, tuple[int, int]] = {}
    by_id: dict[str, deque[tuple[int, int]]] = {}
    waiting: deque[tuple[int, int]] = deque()
    taken = set()
    for at, message in enumerate(messages):
        if calls := calls_of(message):
            by_id, waiting = defaultdict(deque), deque((at, number) for number in range(len(calls)))
            for place, call in zip(waiting, calls, strict=True):
                by_id[str(call.get("id"))].append(place)
        elif message["role"] == "tool":
            candidates = by_id.get(str(message.get("tool_call_id")), waiting)
            while candidates and candidates[0] in taken:
                candidates.popleft()
            if candidates:
                answered[at] = candidates[0]
                taken.add(candidates[0])
    return answered


def _on_messages(change: Callable[[list[Json]], Iterable[Json]]) -> Callable[[Conversation], Conversation]:
    return lambda conversation: conversation._replace(messages=list(change(conversation.messages)))


def _on_tools(change: Callable[[Json], Json]) -> Callable[[Conversation], Conversation]:
    def apply(conversation: Conversation) -> Conversation:
        if not isinstance(conversation.tools, list):
            return conversation
        return conversation._replace(tools=[with_function(tool, change) for tool in conversation.tools])

    return apply


@_on_messages
def _developer_as_system(messages: list[Json]) -> Iterable[Json]:
    return (each | {"role": "system"} if each["role"] == "developer" else each for each in messages)


@_on_messages
def _content_as_text(messages: list[Json]) -> Iterable[Json]:
    return (
        each if isinstance(each.get("content"), str) else each | {"content": _text(each)} for each in messages
    )


@_on_messages
def _names_in_content(messages: list[Json]) -> Iterator[Json]:
    roles = roles_with_several_names(messages)
    for each in messages:
        is_named = each["role"] in roles and each.get("name") and _text(each).strip()
        yield each | {"content": f"{each['name']}: {_text(each)}"} if is_named else each


@_on_tools
def _tools_described(function: Json) -> Json:
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return function | {key: value for key, value in usual.items() if function.get(key) is None}


@_on_tools
def _schemas_spelled_out(function: Json) -> Json:
    def spelled_out(schema: Any) -> Json:
        schema = schema if isinstance(schema, dict) else {}  # `true` is a schema too
        kind = schema.get("type") or ("object" if "properties" in schema else "any")
        more = {"type": kind, "description": schema.get("description") or ""}
        if "default" in schema and not isinstance(schema["default"], str) and {"enum", "oneOf"} & {*schema}:
            more["default"] = as_json(schema["default"])
        if kind == "object" and isinstance(properties := schema.get("properties") or {}, dict):
            more["properties"] = {name: spelled_out(each) for name, each in properties.items()}
        if kind == "array":
            more["items"] = spelled_out(schema["items"]) if "items" in schema else {"type": "any"}
        return schema | more

    has_schema = isinstance(function.get("parameters"), dict)
    return (
        function | {"parameters": spelled_out({"type": "object"} | function["parameters"])}
        if has_schema
        else function
    )


def _arguments_as_objects(conversation: Conversation) -> Conversation:
    def as_object(function: Json) -> Json:
        given = parsed = function.get("arguments") or {}
        if isinstance(given, str):
            parsed = conversation.as_text(parsed_arguments(given))
        return function | {"arguments": parsed if isinstance(parsed, dict) else {"arguments": given}}

    return conversation._replace(messages=[with_calls(each, as_object) for each in conversation.messages])


def parsed_arguments(text: str) -> Json | str:
    """The object that a call's arguments spell, or else the text, since a model may have written anything."""
    try:
        parsed = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        return text
    return parsed if isinstance(parsed, dict) else text


@_on_messages
def _ids_respelled(messages: list[Json]) -> Iterator[Json]:
    """Nine letters and digits are the strictest form. A later turn leaves the earlier ids as they were."""
    answered = _answered_calls(messages)
    ids: dict[Any, str] = defaultdict(lambda: f"c{len(ids):08}")
    for at, each in enumerate(messages):
        if calls := calls_of(each):
            yield each | {"tool_calls": [call | {"id": ids[at, number]} for number, call in enumerate(calls)]}
        else:
            yield each | {"tool_call_id": ids[answered.get(at, at)]} if each["role"] == "tool" else each


@_on_messages
def _results_named(messages: list[Json]) -> list[Json]:
    named = list(messages)
    for at, (source, number) in _answered_calls(messages).items():
        function = function_of(calls_of(messages[source])[number]) or {}
        named[at] = {"name": function["name"]} | messages[at]
    return named


@_on_messages
def _instructions_merged(messages: list[Json]) -> list[Json]:
    instructions = [each for each in messages if each["role"] in _INSTRUCTIONS]
    others = [each for each in messages if each["role"] not in _INSTRUCTIONS]
    return [instructions[0] | {"content": _joined(instructions)}, *others] if instructions else messages


@_on_messages
def _instructions_from_the_user(messages: list[Json]) -> list[Json]:
    opening = [each for each in messages if each["role"] in _INSTRUCTIONS]
    others = [each for each in messages if each["role"] not in _INSTRUCTIONS]
    if opening and others and others[0]["role"] == "user":
        opening.append(others.pop(0))
    return [{"role": "user", "content": _joined(opening)}, *others] if opening else messages


@_on_messages
def _empty_replies_left_out(messages: list[Json]) -> Iterable[Json]:
    return (each for each in messages if each["role"] != "assistant" or calls_of(each) or _text(each).strip())


@_on_messages
def _neighbours_joined(messages: list[Json]) -> Iterator[Json]:
    run: list[Json] = []
    for each, following in pairwise([*messages, {"role": None}]):
        run.append(each)
        if each["role"] != following["role"] or each["role"] not in ("user", "assistant") or calls_of(each):
            yield run[0] | each | {"content": _joined(run)} if len(run) > 1 else each
            run = []


@_on_messages
def _calls_split(messages: list[Json]) -> Iterator[Json]:
    """Each is followed by its result, since such templates take a result to be the last call's."""
    answered = _answered_calls(messages)
    results = {call: at for at, call in answered.items() if len(calls_of(messages[call[0]])) > 1}
    for at, each in enumerate(messages):
        if len(calls := calls_of(each)) > 1:
            for number, call in enumerate(calls):
                yield ({"role": each["role"], "content": ""} if number else each) | {"tool_calls": [call]}
                if (at, number) in results:
                    yield messages[results[at, number]]
        elif answered.get(at) not in results:
            yield each


def _last_answer(messages: list[Json]) -> int:
    answers = (at for at, each in enumerate(messages) if each["role"] == "assistant" and not calls_of(each))
    return max(answers, default=0)


@_on_messages
def _thinking_or_text_beside_calls(messages: list[Json]) -> Iterator[Json]:
    """For a template that takes one of the two, and shows either as reasoning until the next answer."""
    answered = _last_answer(messages)
    for at, each in enumerate(messages):
        if calls_of(each) and each.get("thinking") and _text(each):
            thinking = [] if at < answered else [{"content": each["thinking"]}]
            each = _without(each, "thinking") | {"content": _joined([*thinking, each])}
        yield each


def _text_apart(messages: list[Json], end: int) -> Iterator[Json]:
    for at, each in enumerate(messages):
        if at < end and calls_of(each) and _text(each).strip():
            yield {"role": each["role"], "content": each["content"]}
            each = each | {"content": ""}
        yield each


@_on_messages
def _text_apart_from_earlier_calls(messages: list[Json]) -> Iterator[Json]:
    """A template may keep the text beside a call only until the assistant has answered."""
    return _text_apart(messages, _last_answer(messages))


@_on_messages
def _text_apart_from_calls(messages: list[Json]) -> Iterator[Json]:
    return _text_apart(messages, len(messages))


@_on_messages
def _blank_turns_between(messages: list[Json]) -> Iterator[Json]:
    """Templates that demand alternation count neither calls nor results as the assistant's turn."""
    has_asked, is_calling = False, False
    for each in messages:
        if each["role"] == "user":
            if is_calling:
                yield {"role": "assistant", "content": _BLANK}
            has_asked, is_calling = True, False
        elif each["role"] == "assistant":
            if not has_asked:
                yield {"role": "user", "content": _BLANK}
            has_asked = is_calling = bool(calls_of(each))
        yield each


def _from_the_user(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_result>\n{_text(result)}\n</tool_result>"}


@_on_messages
def _stray_results_from_the_user(messages: list[Json]) -> Iterator[Json]:
    follows_calls = False
    for each in messages:
        follows_calls = follows_calls if each["role"] == "tool" else bool(calls_of(each))
        yield _from_the_user(each) if each["role"] == "tool" and not follows_calls else each


@_on_messages
def _results_from_the_user(messages: list[Json]) -> Iterable[Json]:
    return (_from_the_user(each) if each["role"] == "tool" else each for each in messages)


def _calls_in_content(conversation: Conversation) -> Conversation:
    """In the model's own format, so that it sees what it wrote."""

    def in_content(message: Json) -> Json:
        if not (functions := [function_of(call) or {} for call in calls_of(message)]):
            return message
        calls = [{"name": one["name"], "arguments": one.get("arguments", {})} for one in functions]
        lines = [_text(message), written_calls(conversation.call_format, calls)]
        return _without(message, "tool_calls") | {"content": "\n".join(filter(None, lines))}

    return conversation._replace(messages=list(map(in_content, conversation.messages)))


def _tools_in_the_system_message(conversation: Conversation) -> Conversation:
    """Phi-4-mini's template takes them there, as the JSON of a list of functions."""
    if conversation.call_format != "phi4-mini" or not isinstance(conversation.tools, list):
        return conversation
    first, *others = (messages := conversation.messages) or [{}]
    if first.get("role") != "system":
        first, others = (
            {"role": "system", "content": "You are a helpful assistant with some tools."},
            messages,
        )
    tools = as_json([function_of(tool) or tool for tool in conversation.tools])
    return conversation._replace(messages=[first | {"tools": tools}, *others])


@_on_messages
def _content_as_parts(messages: list[Json]) -> Iterable[Json]:
    return (each | {"content": [{"type": "text", "text": _text(each)}]} for each in messages)


_TURNS = ("user", "assistant", "tool", "call")
CONTENT_AS_PARTS = Adaptation(_content_as_parts, (*_INSTRUCTIONS, *_TURNS), stage=4)

# From the mildest on.
ADAPTATIONS = (
    Adaptation(_developer_as_system, ["developer"]),
    Adaptation(_content_as_text, (*_INSTRUCTIONS, *_TURNS)),
    Adaptation(_names_in_content, ["name"]),
    Adaptation(_tools_in_the_system_message, ["function"], stage=3),
    Adaptation(_tools_described, ["function"]),
    Adaptation(_arguments_as_objects, ["call"]),
    Adaptation(_instructions_merged, (*_INSTRUCTIONS, *_TURNS)),
    Adaptation(_ids_respelled, ["tool"]),
    Adaptation(_results_named, ["tool"]),
    Adaptation(_calls_split, ["call", "tool"], stage=2),
    Adaptation(_empty_replies_left_out, ()),
    Adaptation(_neighbours_joined, _TURNS, stage=1),
    Adaptation(_schemas_spelled_out, ["function"]),
    Adaptation(_thinking_or_text_beside_calls, ()),
    Adaptation(_text_apart_from_earlier_calls, ["assistant", "call"], stage=2),
    Adaptation(_text_apart_from_calls, ["assistant", "call"], stage=2),
    Adaptation(_stray_results_from_the_user, ["tool"]),
    Adaptation(_blank_turns_between, (*_INSTRUCTIONS, *_TURNS, "function"), stage=3),
    Adaptation(_instructions_from_the_user, (*_INSTRUCTIONS, "function")),
    Adaptation(_calls_in_content, ["assistant", "call"]),
    Adaptation(_results_from_the_user, (*_INSTRUCTIONS, "tool")),
    CONTENT_AS_PARTS,
)
