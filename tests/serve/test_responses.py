"""/v1/responses through the official client, streamed and not."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from servers import HELLO, SKY, THINKING, cue, events_of, quoted

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
TIME = WEATHER | {"name": "time"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    def whole(**options):
        return Response.model_validate(
            server.client.responses.create(**{"input": "hello"} | options).to_dict()
        )

    def streamed(extra_body=None, **options):
        body = {"input": "hello", "stream": True} | options | (extra_body or {})
        events = list(map(EVENT.validate_python, events_of(server.http.post("/v1/responses", json=body))))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        assert [
            event.item for event in events if event.type == "response.output_item.done"
        ] == response.output
        for item in response.output:
            deltas = [
                event.delta for event in events if event.type.endswith("delta") and event.item_id == item.id
            ]
            assert "".join(deltas) == (
                item.arguments if item.type == "function_call" else item.content[0].text
            )
        return response

    return whole if request.param == "whole" else streamed


def seen_by_template(server, items, **options):
    with pytest.raises(openai.BadRequestError) as raised:
        server.client.responses.create(input=items, **options, **cue(":", quote=True))
    return quoted(raised.value.body["message"])


def test_an_answer_with_its_usage(respond):
    response = respond(model="tiny")
    assert (response.output_text, response.status, response.model) == ("Hello, world é", "completed", "tiny")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (10, 5)
    assert response.usage.output_tokens_details.reasoning_tokens == 0
    assert respond().usage.input_tokens_details.cached_tokens == 9


def test_an_answer_that_is_cut_short_is_incomplete(respond):
    response = respond(max_output_tokens=2)
    assert (response.output_text, response.incomplete_details.reason) == ("Hello, wor", "max_output_tokens")
    assert response.status == response.output[0].status == "incomplete"


def test_an_empty_answer_is_still_a_message(respond):
    [message] = respond(extra_body={"stop": "H"}).output
    assert (message.type, message.content[0].text) == ("message", "")


def test_reasoning_is_an_item(respond):
    response = respond(**cue("$"))
    assert [(item.type, item.content[0].text) for item in response.output] == [
        ("reasoning", "So"),
        ("message", "Six"),
    ]
    assert response.usage.output_tokens_details.reasoning_tokens == 2


def test_calls_are_items(respond):
    message, *calls = respond(tools=[WEATHER, TIME], **cue("%")).output
    assert message.content[0].text == "Looking." and calls[0].call_id != calls[1].call_id
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("time", {}),
    ]
    assert len(respond(tools=[WEATHER, TIME], parallel_tool_calls=False, **cue("%")).output) == 2


def test_a_call_that_breaks_off_is_text(server):
    body = {"input": "a", "tools": [TIME], "stream": True} | cue("=")["extra_body"]
    events = events_of(server.http.post("/v1/responses", json=body))
    done = {
        each["item"]["type"]: each["item"] for each in events if each["type"] == "response.output_item.done"
    }
    assert done["function_call"]["status"] == "incomplete" and events[-1]["response"]["output"] == [
        done["message"]
    ]


def test_a_function_in_a_namespace_is_called_by_both_names(respond):
    look = {"type": "function", "name": "look", "parameters": SKY, "strict": True}
    tools = [WEATHER, {"type": "namespace", "name": "out", "description": "", "tools": [look]}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [look | {"namespace": "out"}]}
    _, call = respond(
        tools=tools, tool_choice=choice, parallel_tool_calls=False, max_output_tokens=200, **THINKING
    ).output
    assert (call.namespace, call.name, list(json.loads(call.arguments))) == ("out", "look", ["sky"])


def test_a_format_binds_the_answer(respond):
    response = respond(
        text={"format": {"type": "json_schema", "name": "a", "schema": SKY}},
        max_output_tokens=200,
        **THINKING,
    )
    assert json.loads(response.output_text)["sky"] in ("wet", "dry")


def test_logprobs(respond):
    entries = respond(top_logprobs=2, include=["message.output_text.logprobs"]).output[0].content[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Hello, world é"
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_the_client_puts_a_stream_together(server):
    with server.client.responses.stream(model="tiny", input="hello", **cue("$")) as stream:
        kinds = [event.type.removeprefix("response.") for event in stream]
        assert stream.get_final_response().output_text == "Six"

    def item(stem):
        within = ["content_part.added", f"{stem}.delta", f"{stem}.done", "content_part.done"]
        return ["output_item.added", *within, "output_item.done"]

    assert kinds == ["created", "in_progress", *item("reasoning_text"), *item("output_text"), "completed"]


def test_output_items_go_back_as_one_turn(server):
    create = server.client.responses.create
    thought = create(input="hello", **cue("$")).output[0]
    message, call, _ = create(input="hello", tools=[WEATHER, TIME], **cue("%")).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    seen = seen_by_template(
        server, [*HELLO, thought, message, call, result], tools=[TIME], instructions="Be brief."
    )
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    assert seen["messages"] == [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "So",
            "tool_calls": [{"id": call.call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "content": "Rain", "tool_call_id": call.call_id},
    ]
    assert seen["tools"] == [
        {"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}}
    ]


@pytest.mark.parametrize(
    "place",
    [
        lambda text: {"input": text},
        lambda text: {"instructions": text},
        lambda text: {"input": [{"type": "function_call_output", "call_id": "a", "output": text}]},
        lambda text: {"tools": [WEATHER | {"description": text}]},
    ],
)
def test_a_clients_text_never_becomes_a_control_token(server, place):
    spelled, plain = (
        server.client.responses.create(**{"input": "a"} | place(text)) for text in ("<|end|>", "abcdefg")
    )
    assert spelled.usage.input_tokens == plain.usage.input_tokens


def test_what_codex_sends_unasked_is_accepted(respond):
    fields = {"reasoning": {"summary": "auto"}, "store": False, "include": ["reasoning.encrypted_content"]}
    labels = {"prompt_cache_key": "a", "client_metadata": {"turn_id": "b"}, "tool_choice": "auto"}
    assert respond(extra_body=fields | labels).output_text == "Hello, world é"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "time"}}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text.format"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"reasoning": {"effort": "low"}}, "reasoning.effort"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
    ],
)
def test_a_refusal_names_the_field_that_was_sent(server, fields, param):
    response = server.http.post("/v1/responses", json={"input": "hello"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and error["message"].startswith(
        f"{param} is "
    )


def test_a_tool_that_could_not_be_echoed_is_refused(server):
    body = {"input": "a", "tools": [WEATHER | {"parameters": {"default": float("nan")}}]}
    assert (
        server.http.post("/v1/responses", content=json.dumps(body)).json()["error"]["code"] == "invalid_json"
    )


def test_a_stream_that_fails_says_so(server):
    with pytest.raises(openai.APIError, match="NaN"):
        list(server.client.responses.create(input="a", stream=True, **cue("~")))
    body = {"input": "a", "stream": True} | cue("~")["extra_body"]
    error, failed = map(EVENT.validate_python, events_of(server.http.post("/v1/responses", json=body))[-2:])
    assert "NaN" in error.message and failed.response.status == "failed"
