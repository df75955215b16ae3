"""What the server refuses, by name, and what it lets pass."""

import json

import openai
import pytest
from servers import HELLO, KEY

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def error_of(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def one(**message):
    return {"messages": [{"role": "user", "content": "a"} | message]}


def tool(**function):
    return {"tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"store": True}, "store"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"temprature": 1}, "temprature"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        (tool(), "tools[0].function"),
        (tool(name="f", strict=True), "tools[0].function.strict"),
        (tool(name="\ud800"), "tools"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": "0.5"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 1.5}, "max_completion_tokens"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"n": 5}, "n"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stream_options": {"continuous_usage_stats": True}}, "stream_options.continuous_usage_stats"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["a"]}, "messages[0]"),
        (one(role="robot"), "messages[0].role"),
        (one(content=None), "messages[0].content"),
        (one(content="\ud800"), "messages"),
        (one(content=[{"type": "image_url", "image_url": {}}]), "messages[0].content[0].type"),
        (one(content=[{"type": "text"}]), "messages[0].content[0]"),
        (one(tool_calls=[{"function": {"name": "f"}}]), "messages[0].tool_calls"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": ["a"] * 5}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(server, fields, param):
    path, base = (TEXT, {}) if "prompt" in fields else (CHAT, {"messages": HELLO})
    error = error_of(server.http.post(path, content=json.dumps(base | fields)), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert error["message"].startswith(f"{param} is ")


def test_harmless_values_are_accepted(server):
    nulls = dict.fromkeys(["tools", "tool_choice", "stop", "seed", "n", "stream", "audio", "anything"])
    idle = {"response_format": {"type": "text"}, "logit_bias": {}, "store": False, "modalities": ["text"]}
    labels = {"user": "ada", "metadata": {"a": "b"}, "service_tier": "auto", "parallel_tool_calls": True}
    neutral = {"max_tokens": 9.0, "top_logprobs": 0, "stream_options": {"include_usage": True}, "top_k": -1}
    for fields in (nulls, idle, labels, neutral, {"tools": [], "stop": [], "temperature": 9, "top_p": 0}):
        assert server.chat(extra_body=fields).choices[0].message.content == "Hello, world é"
    older = {"suffix": "", "best_of": 1, "echo": False, "logprobs": False}
    assert server.complete(":", extra_body=older).choices[0].text == "Hello, world é"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"a": "\xff"}', b"[" * 19000], ids=len)
def test_a_body_that_is_no_json_object(server, body):
    assert error_of(server.http.post(CHAT, content=body), 400)["code"] == "invalid_json"


def test_an_unknown_path_or_method(server):
    assert "/v1/<b>" in error_of(server.http.get("/v1/<b>"), 404)["message"]
    wrong = server.http.get(CHAT)
    assert "GET" in error_of(wrong, 405)["message"] and wrong.headers["allow"] == "POST"
    assert server.metric("responses_total", route="other", status="404") == 1


def test_the_limit_on_a_body(server):
    body = b'{"prompt": ":"}'.ljust(40000)
    assert server.http.post(TEXT, content=iter([body[:5], body[5:]])).status_code == 200
    for content in (body + b" ", iter([body, b" "])):
        assert "40,000 bytes" in error_of(server.http.post(TEXT, content=content), 413)["message"]


@pytest.mark.parametrize("length", [1001, 35000])
def test_the_limit_on_a_prompt(server, length):
    assert server.complete(":" * 1000).usage.prompt_tokens == 1000
    with pytest.raises(openai.BadRequestError, match=f"{length:,} tokens, but the limit is 1,000") as raised:
        server.complete(":" * length, stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_every_route_but_health_needs_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    for header in (b"", KEY.encode(), f"Basic {KEY}".encode(), f"Bearer {KEY}x".encode(), b"Bearer \xff"):
        headers = {"Authorization": header}
        assert error_of(server.http.post(CHAT, headers=headers), 401)["code"] == "invalid_api_key"
        assert server.http.get("/metrics", headers=headers).status_code == 401
        assert server.http.get("/health", headers=headers).status_code == 200
    assert KEY not in server.log
