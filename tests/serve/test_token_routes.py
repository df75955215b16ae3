"""/tokenize and /detokenize."""

import json

import pytest
from servers import CONTEXT, HELLO, ids


def post(server, path, **fields):
    return server.http.post(path, content=json.dumps(fields)).json()


def test_a_text_goes_there_and_back(server):
    text = "é b<|end|>"
    found = post(server, "/tokenize", prompt=text, return_token_strs=True, add_special_tokens=False)
    pieces = ["Ã", "©", "Ġ", "b", "<|end|>"]
    assert found == {"count": 5, "max_model_len": CONTEXT, "tokens": ids(text), "token_strs": pieces}
    assert post(server, "/detokenize", model="tiny", tokens=found["tokens"]) == {"prompt": text}


def test_a_text_may_be_empty_or_longer_than_a_prompt(server):
    assert [post(server, "/tokenize", prompt="a" * count)["count"] for count in (0, 20000)] == [0, 20000]


def test_a_conversation_has_the_tokens_of_its_chat(server):
    tools = [{"type": "function", "function": {"name": "f"}}]
    fields = {"messages": [{"role": "user", "content": "<|end|>"}], "tools": tools}
    chat = server.chat(**fields, extra_body={"return_token_ids": True})
    assert post(server, "/tokenize", **fields)["tokens"] == chat.prompt_token_ids


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/tokenize", {"prompt": "a", "return_token_strs": 1}, "return_token_strs"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [10**30]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
    ],
)
def test_a_bad_field_is_named(server, path, fields, param):
    assert post(server, path, **fields)["error"]["param"] == param
