"""/v1/chat/completions through the official client, streamed and not."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from servers import HELLO, cue, quoted
from tiny_checkpoints import byte_tokenizer

from jax_mpk.models import Tokenizer
from jax_mpk.models.tokenizer.chat_template import ChatTemplate
from jax_mpk.serve.conversation import conversation_of
from jax_mpk.serve.protocols import ChatBody

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, server):
    """The client's own helper puts a stream together, so both ways must give the same completion."""

    def whole(**options):
        return ChatCompletion.model_validate(server.chat(**options).to_dict())

    def streamed(**options):
        usage = {"include_usage": True}
        with server.client.chat.completions.stream(
            model="tiny", messages=HELLO, stream_options=usage, **options
        ) as stream:
            for event in stream:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
            return stream.current_completion_snapshot

    return whole if request.param == "whole" else streamed


def seen_by_template(server, messages, **options):
    with pytest.raises(openai.BadRequestError) as raised:
        server.chat(messages, **options, **cue(":", quote=True))
    return quoted(raised.value.body["message"])


def test_an_answer_with_its_usage(chat):
    completion = chat()
    [choice], usage = completion.choices, completion.usage
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello, world é")
    assert (choice.finish_reason, choice.logprobs, choice.message.tool_calls) == ("stop", None, None)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (10, 5, 15)
    assert completion.model == "tiny" and completion.id.startswith("chatcmpl-")
    assert chat().usage.prompt_tokens_details.cached_tokens == 9


def test_the_events_of_a_stream(server):
    response = server.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": True})
    *events, done, rest = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({chunk["id"] for chunk in chunks}) == 1 and not any("usage" in chunk for chunk in chunks)
    first, *middle, last = (chunk["choices"][0] for chunk in chunks)
    assert first["delta"] == {"role": "assistant", "content": ""}
    assert all(each["delta"]["content"] and each["finish_reason"] is None for each in middle)
    assert (last["delta"], last["finish_reason"]) == ({}, "stop")


@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({"max_tokens": 2}, "Hello, wor", "length"),
        ({"max_tokens": 4, "max_completion_tokens": 1}, "Hello", "length"),
        ({"max_tokens": 10**9}, "Hello, world é", "stop"),
        ({"stop": "orl"}, "Hello, w", "stop"),
        ({"stop": ["", "lo!", "H"]}, "", "stop"),
    ],
)
def test_what_ends_an_answer(chat, options, content, reason):
    [choice] = chat(**options).choices
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_logprobs_have_the_bytes_of_each_token(chat):
    entries = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["Hello", ", wor", "ld ", "bytes:\\xc3", "bytes:\\xa9"]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Hello, world é"
    for entry in entries:
        best, second = entry.top_logprobs
        assert (best.bytes, best.logprob) == (
            entry.bytes,
            entry.logprob,
        ) and second.logprob < best.logprob < 0
    assert chat(logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_choices_draw_apart_and_a_seed_repeats_them(chat):
    def contents(**options):
        completion = chat(temperature=2, max_tokens=8, seed=-5, **options)
        assert completion.usage.prompt_tokens == 10
        return [choice.message.content for choice in completion.choices]

    three = contents(n=3)
    assert len(set(three)) == 3 and contents(n=3) == three and contents() == three[:1]


@pytest.mark.parametrize(
    ("start", "reasoning", "answer"),
    [("#", "Hmm.", "Four"), ("<think>", "Well", "Five"), ("$", "So", "Six"), ("assistant", "Hm.", "Seven!")],
)
def test_reasoning_comes_apart_from_the_answer(chat, start, reasoning, answer):
    message = chat(**cue(start)).choices[0].message
    assert (message.reasoning_content, message.content) == (reasoning, answer)


@pytest.mark.parametrize(
    ("start", "stop", "reasoning", "answer"),
    [
        ("#", ["\n", "m", "ur"], "Hmm.", "Fo"),
        ("<think>", "e", "Well", "Fiv"),
        ("assistant", ["a", "e"], "Hm.", "S"),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(chat, start, stop, reasoning, answer):
    [choice] = chat(stop=stop, **cue(start)).choices
    assert (choice.message.reasoning_content, choice.message.content) == (reasoning, answer)
    assert choice.finish_reason == "stop"


def test_reasoning_goes_back_to_a_template_that_calls_it_thinking():
    tokenizer = Tokenizer(
        byte_tokenizer(), ChatTemplate("{{ message.thinking }}{{ message.tool_calls }}", {})
    )
    reply = {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}],
    }
    body = ChatBody.parse(json.dumps({"messages": [reply, reply | {"content": "Wait."}]}).encode())
    messages, _ = conversation_of(body, tokenizer, {})
    assert [message.get("thinking") for message in messages] == ["Hm.", "Hm."]


def test_tool_calls_come_back_as_such(chat):
    [choice] = chat(tools=[WEATHER], **cue("%")).choices
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
    found = [(call.type, call.function.name, json.loads(call.function.arguments)) for call in calls]
    assert found == [("function", "weather", {"city": "Oslo"}), ("function", "time", {})]
    assert calls[0].id != calls[1].id
    [choice] = chat(tools=[WEATHER], parallel_tool_calls=False, **cue("%")).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["weather"]


@pytest.mark.parametrize(
    "options",
    [{"tools": [WEATHER], **cue("^")}, {"tools": [WEATHER], "tool_choice": "none", **cue("*")}, cue("*")],
)
def test_a_call_that_is_malformed_or_unasked_stays_content(chat, options):
    [choice] = chat(**options).choices
    assert choice.message.content.startswith('<tool_call>{"name": ')
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_a_call_that_breaks_off_is_content(server):
    [choice] = server.chat(tools=[WEATHER], **cue("=")).choices
    assert choice.message.content.endswith('"UT')
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_a_call_and_its_result_go_back_to_the_template(server):
    reply = server.chat(tools=[WEATHER], **cue("*")).choices[0].message
    [call] = reply.tool_calls
    assert reply.content is None
    result = {"role": "tool", "tool_call_id": call.id, "content": "May"}
    seen = seen_by_template(server, [*HELLO, reply.model_dump(), result], tools=[WEATHER])
    as_object = {"id": call.id, "type": "function", "function": {"name": "date", "arguments": {}}}
    assert seen["messages"] == [
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [as_object]},
        result,
    ]
    assert json.dumps(seen["tools"]) == json.dumps([WEATHER])


def test_earlier_arguments_that_are_not_json_go_back_as_they_came(server):
    calls = [{"type": "function", "function": {"name": "f", "arguments": text}} for text in ("{oops", "[1]")]
    reply = {"role": "assistant", "content": "a", "tool_calls": calls}
    [seen] = seen_by_template(server, [reply | {"refusal": "No."}])["messages"]
    assert seen == reply | {"content": "a\nNo."}


def test_parts_roles_and_earlier_reasoning_reach_the_template(server):
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": "c", "reasoning": "d", "tool_calls": []},
        {"role": "user", "content": "", "name": "Ada"},
    ]
    assert seen_by_template(server, messages)["messages"] == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "c", "reasoning_content": "d"},
        messages[2],
    ]


@pytest.mark.parametrize(
    "place",
    [
        lambda text: {"messages": [{"role": "user", "content": text}]},
        lambda text: {"messages": [{"role": "tool", "content": [{"type": "text", "text": text}]}]},
        lambda text: {"messages": [{"role": "assistant", "content": text}]},
        lambda text: {
            "messages": [
                {
                    "role": "assistant",
                    "tool_calls": [{"function": {"name": "f", "arguments": f'{{"{text}":1}}'}}],
                }
            ]
        },
        lambda text: {"tools": [{"type": "function", "function": {"name": "f", "description": text}}]},
        lambda text: cue(":", note=text),
    ],
)
def test_a_clients_text_never_becomes_a_control_token(server, place):
    spelled, plain = (server.chat(**place(text)).usage.prompt_tokens for text in ("<|end|>", "abcdefg"))
    assert spelled == plain


def test_a_variable_that_the_template_lacks_is_logged(server):
    assert server.chat(**cue(":", enable_thinking=False)).choices[0].finish_reason == "stop"
    assert "warning: The chat template never reads 'enable_thinking'." in server.log


def test_a_failure_is_reported_and_the_server_goes_on(server):
    before = server.metric("choices_total", finish_reason="error")
    with pytest.raises(openai.InternalServerError, match="NaN") as raised:
        server.chat(**cue("~"))
    assert raised.value.type == "server_error"
    with server.chat(stream=True, **cue("~")) as stream:
        assert next(stream).choices[0].delta.role == "assistant"
        with pytest.raises(openai.APIError, match="NaN"):
            list(stream)
    assert server.chat().choices[0].message.content == "Hello, world é"
    assert server.metric("choices_total", finish_reason="error") == before + 2
