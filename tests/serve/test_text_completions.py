"""/v1/completions and /v1/models through the official client."""

import openai
import pytest
from openai.types import Completion
from servers import ids

HELLO, THOUGHT = "Hello, world é", "[THINK]So[/THINK]Six"


@pytest.mark.parametrize(
    ("prompt", "n", "texts", "prompt_tokens"),
    [
        ("a:", 1, [HELLO], 2),
        (ids("a:"), 1, [HELLO], 2),
        (["a:", "$"], 2, [HELLO, HELLO, THOUGHT, THOUGHT], 3),
        ([ids("$"), ids("ab:")], 1, [THOUGHT, HELLO], 4),
    ],
)
def test_each_form_of_prompt(server, prompt, n, texts, prompt_tokens):
    whole = Completion.model_validate(server.complete(prompt, n=n).to_dict())
    found = [(choice.index, choice.text, choice.finish_reason) for choice in whole.choices]
    assert found == [(index, text, "stop") for index, text in enumerate(texts)]
    assert whole.usage.prompt_tokens == prompt_tokens

    *chunks, last = server.complete(prompt, n=n, stream=True, stream_options={"include_usage": True})
    for index, text in enumerate(texts):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.text for choice in own) == text
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_completion_has_sixteen_tokens_unless_told(server):
    completion = server.complete("&")
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (16, "length")


def test_echo(server):
    assert server.complete(ids("a:"), echo=True).choices[0].text == f"a:{HELLO}"
    chunks = server.complete("a:", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"a:{HELLO}"


def test_logprobs_in_the_older_format(server):
    whole = server.complete("é:", logprobs=3).choices[0].logprobs
    assert whole.tokens == ["Hello", ", wor", "ld ", "bytes:\\xc3", "bytes:\\xa9"]
    assert whole.text_offset == [2, 7, 12, 15, 15]
    for token, logprob, top in zip(whole.tokens, whole.token_logprobs, whole.top_logprobs, strict=True):
        assert len(top) == 3 and top[token] == logprob == max(top.values())

    parts = [chunk.choices[0].logprobs for chunk in server.complete("é:", logprobs=0, stream=True)]
    assert [offset for part in parts for offset in part.text_offset] == whole.text_offset
    assert [list(top) for part in parts for top in part.top_logprobs] == [[token] for token in whole.tokens]


@pytest.mark.parametrize("prompt", ["é:Hello, wor", ids("é:")])
def test_an_echo_scores_the_prompt_as_its_tokens_were_scored_when_written(server, prompt):
    written = server.complete("é:", logprobs=2).choices[0].logprobs
    [choice] = server.complete(prompt, echo=True, logprobs=2).choices
    found = choice.logprobs
    assert choice.text == f"é:{HELLO}"
    assert found.tokens == ["bytes:\\xc3", "bytes:\\xa9", ":", *written.tokens, "<|end|>"]
    assert found.text_offset == [0, 0, 1, *written.text_offset, len(choice.text)]
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.token_logprobs[3:-1] == pytest.approx(written.token_logprobs, abs=1e-4)

    chunks = [chunk.choices[0] for chunk in server.complete(prompt, echo=True, logprobs=2, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == found.tokens


def test_a_prompt_is_scored_without_a_new_token(server):
    completion = server.complete([":Hello!", "a"], max_tokens=0, extra_body={"prompt_logprobs": 1})
    assert [(choice.text, choice.finish_reason) for choice in completion.choices] == [("", "length")] * 2
    assert completion.usage.completion_tokens == 0 and completion.choices[1].prompt_logprobs == [None]
    first, likely, unlikely = completion.choices[0].prompt_logprobs
    assert first is None
    assert [(each["decoded_token"], each["rank"]) for each in likely.values()] == [("Hello", 1)]
    assert [(each["decoded_token"], each["rank"]) for each in unlikely.values()] == [
        ("!", None),
        (", wor", 1),
    ]
    [echo] = server.complete(":Hello!", max_tokens=0, echo=True, logprobs=0).choices
    assert echo.logprobs.token_logprobs[2] == pytest.approx(unlikely[str(*ids("!"))]["logprob"], abs=1e-4)
    chat = server.chat(max_tokens=0, extra_body={"prompt_logprobs": 0})
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens == 10


def test_the_one_model_is_listed_and_no_other_is_served(server):
    [listed] = server.client.models.list()
    assert (listed.id, listed.object) == ("tiny", "model") and server.client.models.retrieve("tiny") == listed
    for ask in (lambda: server.client.models.retrieve("a/b"), lambda: server.chat(model="a/b")):
        with pytest.raises(openai.NotFoundError, match="not 'a/b'") as raised:
            ask()
        assert raised.value.code == "model_not_found"
