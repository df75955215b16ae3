"""What the server refuses, by name, and what it lets pass."""

import json

import httpx
import openai
import pytest
from servers import HELLO, KEY, ORIGIN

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
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": 1}}}, "response_format"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"cache_salt": "a"}, "cache_salt"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"temprature": 1}, "temprature"),
        ({"tool_choice": "required"}, "tool_choice"),
        (tool(name="g") | {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        (tool(), "tools[0].function"),
        (tool(name="f", strict=True, parameters={"type": "nothing"}), "tools"),
        (tool(name="\ud800"), "tools"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": "0.5"}, "top_p"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 1.5}, "max_completion_tokens"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"n": 5}, "n"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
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
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(server, fields, param):
    path, base = (TEXT, {}) if "prompt" in fields else (CHAT, {"messages": HELLO})
    error = error_of(server.http.post(path, content=json.dumps(base | fields)), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert error["message"].startswith(f"{param} is ")


def test_harmless_values_are_accepted(server):
    nulls = dict.fromkeys(["tools", "tool_choice", "stop", "seed", "n", "stream", "audio", "anything"])
    idle = {"response_format": {"type": "text"}, "logit_bias": {}, "store": True, "modalities": ["text"]}
    labels = {"user": "ada", "metadata": {"a": "b"}, "service_tier": "auto", "parallel_tool_calls": True}
    neutral = {"max_tokens": 9.0, "top_logprobs": 0, "stream_options": {"include_usage": True}, "top_k": -1}
    of_vllm = {"priority": 1, "request_id": "a", "use_beam_search": False, "bad_words": [], "echo": False}
    empty = {"tools": [], "stop": [], "temperature": 9, "top_p": 0}
    for fields in (nulls, idle, labels, neutral, of_vllm, empty):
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


@pytest.mark.parametrize(
    "path", ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"]
)
def test_each_route_has_the_guards(server, path):
    assert server.http.post(path, headers={"Authorization": "", "x-api-key": "wrong"}).status_code == 401
    assert server.http.post(path, headers={"Authorization": "", "x-api-key": KEY}).status_code == 400
    assert server.http.post(path, content=b" " * 40001).status_code == 413
    assert server.metric("responses_total", route=path, status="413") == 1


def test_only_a_listed_origin_may_call_from_a_browser(server):
    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return httpx.options(server.url.join(CHAT), headers=asked | {"Origin": origin}, trust_env=False)

    allowed = preflight(ORIGIN)
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, "authorization")
    assert preflight("http://localhost:3001").status_code == 400
    for key, status in (("wrong", 401), (KEY, 200)):
        headers = {"Origin": ORIGIN, "Authorization": f"Bearer {key}"}
        response = server.http.post(CHAT, json={"messages": HELLO, "stream": True}, headers=headers)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, ORIGIN)
    other = server.http.get("/v1/models", headers={"Origin": "http://localhost:3001"})
    assert "access-control-allow-origin" not in other.headers
