"""Anthropic's /v1/messages over plain HTTP, streamed and not. The slow tests use its own client."""

import json

import pytest
from servers import HELLO, SKY, events_of, quoted

PATH = "/v1/messages"
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("weather", "time")]


def post(server, cue=":", path=PATH, **fields):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 200, "chat_template_kwargs": {"cue": cue}}
    return server.http.post(path, json=body | fields)


def put_together(events):
    start, *middle, ending, stop = events
    assert [each["type"] for each in (start, ending, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    message, block = start["message"] | ending["delta"] | {"usage": ending["usage"]}, None
    for event in middle:
        assert event["index"] == len(message["content"]) and (block is None) == ("content_block" in event)
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            [(name, text)] = [each for each in event["delta"].items() if each[0] != "type"]
            block[name] = block.get(name, "") + text
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            message["content"].append(block)
            block = None
    return message


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    if request.param == "whole":
        return lambda *cue, **fields: post(server, *cue, **fields).raise_for_status().json()
    return lambda *cue, **fields: put_together(events_of(post(server, *cue, stream=True, **fields)))


def test_an_answer_with_its_usage(ask):
    ask()
    message = ask()
    assert message.pop("id").startswith("msg_")
    assert message == {
        "type": "message",
        "role": "assistant",
        "model": "tiny",
        "content": [{"type": "text", "text": "Hello, world é"}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": 1,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 9,
            "output_tokens": 5,
        },
    }


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({"max_tokens": 2}, "Hello, wor", "max_tokens", None),
        ({"stop_sequences": ["d ", "orl", "x"]}, "Hello, w", "stop_sequence", "orl"),
        ({"stop_sequences": ["x"]}, "Hello, world é", "end_turn", None),
    ],
)
def test_what_ends_an_answer(ask, fields, text, reason, sequence):
    message = ask(**fields)
    assert (message["content"][0]["text"], message["stop_reason"], message["stop_sequence"]) == (
        text,
        reason,
        sequence,
    )


def test_thinking_is_a_block_and_no_stop_sequence_ends_it(ask):
    message = ask("#", stop_sequences=["m", "ur"], thinking={"type": "adaptive"})
    thought, answer = message["content"]
    assert (thought["type"], thought["thinking"], answer["text"]) == ("thinking", "Hmm.", "Fo")
    assert thought["signature"] and message["stop_sequence"] == "ur"


def test_calls_are_blocks(ask):
    message = ask("%", tools=TOOLS)
    text, *calls = message["content"]
    assert (text["text"], message["stop_reason"]) == ("Looking.", "tool_use") and calls[0]["id"] != calls[1][
        "id"
    ]
    assert [(call["name"], call["input"]) for call in calls] == [("weather", {"city": "Oslo"}), ("time", {})]
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask("%", tools=TOOLS, tool_choice=single)["content"]) == 2
    assert ask("%", tools=TOOLS, tool_choice={"type": "none"})["stop_reason"] == "end_turn"


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "look"}]
)
def test_a_call_is_forced(ask, choice):
    _, call = ask("$", tools=[{"name": "look", "input_schema": SKY, "strict": True}], tool_choice=choice)[
        "content"
    ]
    assert call["name"] == "look" and call["input"]["sky"] in ("wet", "dry")


def test_a_call_that_breaks_off_is_text(server):
    message = post(server, "=", tools=TOOLS).json()
    [block] = message["content"]
    assert block["text"].endswith('"UT') and message["stop_reason"] == "end_turn"


def test_arguments_keep_their_characters(server):
    schema = {"properties": {"town": {"const": "Tromsø 🌧"}}, "required": ["town"]}
    tools = [{"name": "look", "input_schema": SKY | schema, "strict": True}]
    call = post(server, "$", tools=tools, tool_choice={"type": "tool", "name": "look"}).json()["content"][-1]
    assert call["input"] == {"town": "Tromsø 🌧"}


def test_a_format_binds_the_answer(ask):
    _, block = ask("$", output_config={"format": {"type": "json_schema", "schema": SKY}})["content"]
    assert json.loads(block["text"])["sky"] in ("wet", "dry")


def test_a_last_message_of_the_assistant_is_continued(ask):
    message = ask("$", messages=[*HELLO, {"role": "assistant", "content": "Hello"}])
    assert message["content"] == [{"type": "text", "text": ", world é"}]


def test_blocks_go_back_to_the_template(server):
    thought = post(server, "$").json()["content"][0]
    text, call, _ = post(server, "%", tools=TOOLS).json()["content"]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "No sky", "is_error": True}
    messages = [
        *HELLO,
        {"role": "assistant", "content": [thought, text, call]},
        {"role": "user", "content": [result, {"type": "text", "text": "Well?", "cache_control": {}}]},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: a", "Be brief.")]
    refusal = post(
        server, messages=messages, system=system, tools=TOOLS[1:], chat_template_kwargs={"quote": 1}
    )
    seen = quoted(refusal.json()["error"]["message"])
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    assert seen["messages"] == [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "So",
            "tool_calls": [{"id": call["id"], "type": "function", "function": function}],
        },
        {"role": "tool", "content": "Error: No sky", "tool_call_id": call["id"]},
        {"role": "user", "content": "Well?"},
    ]
    assert seen["tools"] == [
        {"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}}
    ]


def test_tokens_are_counted_as_text_and_beyond_the_limit(server):
    def count(**fields):
        return post(server, path=f"{PATH}/count_tokens", max_tokens=None, **fields).json()["input_tokens"]

    usage = post(server, system="<|end|>", tools=TOOLS).json()["usage"]
    assert count(system="abcdefg", tools=TOOLS) == usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert count(system="a" * 20000) == count(system="a") + 19999
    assert "prompt is too long" in post(server, system="a" * 20000).json()["error"]["message"]


def test_what_claude_code_sends_unasked_is_accepted(ask):
    message = ask(
        messages=[*HELLO, {"role": "system", "content": [{"type": "text", "text": "a"}]}],
        tools=[TOOLS[0] | {"defer_loading": True}],
        metadata={"user_id": "a"},
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    )
    assert message["content"][0]["text"] == "Hello, world é"


def one(**block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        (one(type="image"), "messages[0].content[0].type"),
        (one(type="tool_use", id="a", name="f"), "messages[0].content[0].type"),
        (one(type="tool_result"), "messages[0].content[0].tool_use_id"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "date"}}, "tool_choice"),
        ({"output_config": {"effort": "low"}}, "output_config.effort"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "a"}}}},
            "output_config.format",
        ),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"stop_sequences": ["a"] * 17}, "stop_sequences"),
    ],
)
def test_a_refusal_names_the_field_that_was_sent(server, fields, param):
    response = post(server, **fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert body["error"]["message"].startswith(f"{param} is ")


def test_a_thread_is_refused_so_that_the_client_goes_on_without_one(server):
    error = post(server, thread={"type": "create"}).json()["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}


def test_each_error_has_its_type(server):
    responses = {
        "authentication_error": server.http.post(PATH, headers={"Authorization": ""}),
        "not_found_error": post(server, model="other"),
        "api_error": post(server, "~"),
    }
    assert [response.json()["error"]["type"] for response in responses.values()] == list(responses)
    last = events_of(post(server, "~", stream=True))[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")
