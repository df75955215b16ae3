"""The fields that steer, bind and report an answer, many of them vLLM's."""

import json

import pytest
from servers import HELLO, SKY, THINKING, cue, ids

import jax_mpk
from jax_mpk.models.tokenizer.chat_template import ChatTemplate
from jax_mpk.models.tokenizer.prompt_limit import NO_LIMIT
from jax_mpk.serve.prompts import Prompts
from jax_mpk.serve.protocols import ChatBody, MessagesBody

SKIES = [{"sky": "wet"}, {"sky": "dry"}]


def text(server, prompt=":", **fields):
    [choice] = server.complete(prompt, extra_body=fields).choices
    return choice.text


def tokens(server, prompt):
    return server.http.post("/tokenize", json={"prompt": prompt}).json()["tokens"]


def test_a_bias_forces_or_forbids_a_token(server):
    assert text(server, max_tokens=3, logit_bias={str(*ids("x")): 100}) == "xxx"
    assert "ld " not in text(server, logit_bias={str(*tokens(server, "ld ")): -100})


def test_the_end_token_is_ignored_or_put_off(server):
    assert text(server, max_tokens=6, ignore_eos=True) == "Hello, world é<|end|>"
    longer = server.complete(":", max_tokens=7, extra_body={"min_tokens": 7})
    assert longer.usage.completion_tokens == 7 and "<|end|>" not in longer.choices[0].text


def test_stop_tokens_join_the_models_own(server):
    assert text(server, stop_token_ids=tokens(server, "ld ")) == "Hello, wor"
    assert text(server, stop_token_ids=tokens(server, "ld "), ignore_eos=True) == "Hello, wor"
    assert text(server, stop_token_ids=ids("x")) == "Hello, world é"


def test_special_tokens_are_skipped_on_request_and_still_mark_reasoning(server):
    def message(start, **fields):
        return server.chat(extra_body=cue(start)["extra_body"] | fields).choices[0].message

    assert (text(server, "+"), message("+").content) == ("Left<|pad|>Right",) * 2
    assert text(server, "+", skip_special_tokens=True) == "LeftRight"
    assert message("+", skip_special_tokens=True).content == "LeftRight"
    thought = message("$", skip_special_tokens=True)
    assert (thought.reasoning_content, thought.content) == ("So", "Six")
    assert message("$", include_reasoning=False).to_dict().keys() == {"role", "content", "refusal"}


def test_token_ids_come_back_with_the_stop_token(server):
    asked, written = {"extra_body": {"return_token_ids": True}}, tokens(server, "Hello, world é<|end|>")
    prompt = ids("<|pad|><|start|>hello<|end|><|start|>:")
    [choice] = server.complete("a:", **asked).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (ids("a:"), written)
    whole = server.chat(**asked)
    assert (whole.prompt_token_ids, whole.choices[0].token_ids) == (prompt, written)

    chats, texts = list(server.chat(stream=True, **asked)), list(server.complete("a:", stream=True, **asked))
    assert (chats[0].prompt_token_ids, texts[0].choices[0].prompt_token_ids) == (prompt, ids("a:"))
    for chunks in (chats, texts):
        assert [token for each in chunks for token in getattr(each.choices[0], "token_ids", ())] == written
    [choice] = server.complete(":", logprobs=0, extra_body={"return_tokens_as_token_ids": True}).choices
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in written[:-1]]


def test_every_chunk_may_carry_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.chat(stream=True, stream_options=options)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-1], last.usage.completion_tokens) == (0, 5, 5)
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {10}


def test_obfuscation_pads_every_chunk(server):
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_obfuscation": True}}
    *events, _, _ = server.http.post("/v1/chat/completions", json=body).text.split("\n\n")
    assert len({len(event) % 32 for event in events}) == 1
    assert all("obfuscation" in json.loads(event.removeprefix("data: ")) for event in events)


def test_a_final_message_is_continued(server):
    begun = [*HELLO, {"role": "assistant", "content": "Hi:"}]
    completion = server.chat(begun, extra_body={"continue_final_message": True, "return_token_ids": True})
    assert completion.prompt_token_ids[-4:] == ids("<|start|>Hi:")
    assert completion.choices[0].message.content == "Hello, world é"


@pytest.mark.parametrize(
    ("fields", "answers"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SKY}}}, SKIES),
        ({"structured_outputs": {"json": SKY}}, SKIES),
        ({"guided_json": SKY}, SKIES),
        ({"structured_outputs": {"regex": "4[0-2]"}}, [40, 41, 42]),
        ({"guided_regex": "4[0-2]"}, [40, 41, 42]),
        ({"guided_choice": ["true", "false"]}, [True, False]),
        ({"guided_grammar": 'start: "[" "7" "]"'}, [[7]]),
    ],
)
def test_an_answer_is_bound_after_its_reasoning(server, fields, answers):
    for choice in server.chat(n=2, max_tokens=200, extra_body=fields | THINKING["extra_body"]).choices:
        assert json.loads(choice.message.content) in answers and choice.finish_reason == "stop"
        assert choice.message.reasoning_content == "So"
    assert json.loads(text(server, max_tokens=200, **fields)) in answers


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "look"}}])
def test_a_call_is_forced_and_its_arguments_stream(server, choice):
    tools = [{"type": "function", "function": {"name": "look", "parameters": SKY, "strict": True}}]
    stream = server.chat(
        tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=200, stream=True, **THINKING
    )
    choices = [chunk.choices[0] for chunk in stream]
    first, *rest = [call for each in choices for call in each.delta.tool_calls or ()]
    assert first.function.name == "look" and all(not each.id and not each.function.name for each in rest)
    assert json.loads("".join(each.function.arguments for each in (first, *rest))) in SKIES
    assert choices[-1].finish_reason == "tool_calls"


SWITCH, EFFORT = "{{ enable_thinking }}", "{{ reasoning_effort }}"


@pytest.mark.parametrize(
    ("template", "kind", "fields", "shown"),
    [
        ("{{ add_generation_prompt }}", ChatBody, {}, "True"),
        ("{{ add_generation_prompt }}", ChatBody, {"add_generation_prompt": False}, "False"),
        (SWITCH, ChatBody, {"reasoning_effort": "none"}, "False"),
        (SWITCH, MessagesBody, {"thinking": {"type": "disabled"}}, "False"),
        (SWITCH, MessagesBody, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True"),
        (SWITCH, MessagesBody, {"output_config": {"effort": "high"}}, ""),
        (EFFORT, MessagesBody, {"output_config": {"effort": "high"}}, "high"),
    ],
)
def test_what_a_field_tells_the_template(conversing, template, kind, fields, shown):
    prompts = Prompts(jax_mpk.load(conversing), "tiny", None)
    prompts.tokenizer.template = ChatTemplate("{{ messages[0].content }}" + template, {})
    body = kind.of({"messages": HELLO} | fields, NO_LIMIT)
    if kind is ChatBody:
        prompt = prompts.chat(body, NO_LIMIT)
    else:
        with body.as_chat(NO_LIMIT, **prompts.without_idle_effort(body)) as chat:
            prompt = prompts.chat(chat, NO_LIMIT)
    assert prompt.tokens == ids(f"hello{shown}")
