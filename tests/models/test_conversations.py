"""Every part of a conversation reaches the prompt, whatever the template expects, or is named."""

import json
import random
import re

import pytest
from tiny_checkpoints import END, START, byte_tokenizer

from jax_mpk.models import Tokenizer
from jax_mpk.models.errors import ConversationError
from jax_mpk.models.tokenizer.chat_template import ChatTemplate


def each(body, condition="true"):
    return f"{{% for m in messages if {condition} %}}{body}{{% endfor %}}"


def refusing(condition):
    return each(f"{{{{ raise_exception('no') if {condition} }}}}")


def calls(body, listed="m.tool_calls"):
    return f"{{% for c in {listed} or [] %}}({{{{ c.function.name }}}} {body}){{% endfor %}}"


ARGUMENTS = "{{ c.function.arguments | tojson }}"
TURN = "[{{ m.role }} {{ m.content }}" + calls(ARGUMENTS) + "]"
PLAIN = each(TURN)
FIRST_INSTRUCTION = "{{ messages[0].content if messages[0].role == 'system' }}" + each(
    TURN, "m.role not in ('system', 'developer')"
)
ALTERNATING = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]") + PLAIN
ALTERNATING_BESIDE_CALLS = (
    each(
        "{{ raise_exception('no') if m.role != ['user', 'assistant'][loop.index0 % 2] or not m.content }}",
        "m.role != 'tool' and not m.tool_calls",
    )
    + PLAIN
)
ONE_CALL = each("[{{ m.role }} {{ m.content }}" + calls(ARGUMENTS, "(m.tool_calls or [])[:1]") + "]")
CALLS_OR_TEXT = each("[{{ m.role }} {{ m.content if not m.tool_calls }}" + calls(ARGUMENTS) + "]")
NO_CALLS = each("[{{ m.role }} {{ m.content }}]")
NO_RESULTS = each(TURN, "m.role != 'tool'")
SHORT_IDS = refusing("m.role == 'tool' and m.tool_call_id | length != 9") + each(
    "[{{ m.tool_call_id }}{{ m.content }}" + calls("{{ c.id }} " + ARGUMENTS) + "]"
)
KEYED_ARGUMENTS = each(
    "[{{ m.content }}"
    + calls("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}")
    + "]"
)
PARTS = each("[{% for part in m.content %}{{ part.text }}{% endfor %}]")
STRINGS = each("[{{ m.content if m.content is string }}]")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*names, content="", arguments=None):
    functions = [{"name": name, "arguments": arguments or {}} for name in names]
    listed = [{"id": one["name"], "type": "function", "function": one} for one in functions]
    return said("assistant", content, tool_calls=listed)


def result(name):
    return said("tool", name.upper(), tool_call_id=name)


def tool(**function):
    return {"type": "function", "function": function}


S, D, U, A = said("system", "s"), said("developer", "d"), said("user", "u"), said("assistant", "a")
BYTES = byte_tokenizer()


def tokens_of(source, messages, **variables):
    return Tokenizer(BYTES, ChatTemplate(source, {})).encode_chat(messages, variables)


def prompt(source, messages, **variables):
    return BYTES.decode(tokens_of(source, messages, **variables), skip_special_tokens=False)


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (PLAIN, [S, D, U, U, S], "[system s][developer d][user u][user u][system s]"),
        (FIRST_INSTRUCTION, [S, D, U], "s\n\nd[user u]"),
        (FIRST_INSTRUCTION, [D, U], "d[user u]"),
        (FIRST_INSTRUCTION, [U, A, S, U], "s[user u][assistant a][user u]"),
        (FIRST_INSTRUCTION, [S, said("system", "s"), U], "s\n\ns[user u]"),
        (ALTERNATING, [S, U, U, A, A, U], "[user s\n\nu\n\nu][assistant a\n\na][user u]"),
        (ALTERNATING, [S], "[user s]"),
        (ALTERNATING, [A, U], "[user  ][assistant a][user u]"),
        (ALTERNATING_BESIDE_CALLS, [U, said("assistant", ""), U], "[user u\n\nu]"),
        (
            ALTERNATING_BESIDE_CALLS,
            [U, calling("f"), result("f"), U],
            "[user u][assistant (f {})][tool F][assistant  ][user u]",
        ),
        (
            ONE_CALL,
            [calling("f", "g", content="a"), result("g"), result("f")],
            "[assistant a(f {})][tool F][assistant (g {})][tool G]",
        ),
        (CALLS_OR_TEXT, [calling("f", content="a")], "[assistant a][assistant (f {})]"),
        (
            NO_CALLS,
            [calling("f", content="a", arguments={"x": "é"})],
            '[assistant a\n<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>]',
        ),
        (
            NO_RESULTS,
            [calling("f"), result("f")],
            "[assistant (f {})][user <tool_result>\nF\n</tool_result>]",
        ),
        (
            SHORT_IDS,
            [calling("f", "g"), result("g"), result("f")],
            "[(f c00000000 {})(g c00000001 {})][c00000001G][c00000000F]",
        ),
        (PLAIN, [calling("f", arguments="{oops")], '[assistant (f "{oops")]'),
        (KEYED_ARGUMENTS, [calling("f", arguments="{oops")], "[(f arguments={oops)]"),
        (KEYED_ARGUMENTS, [calling("f", arguments='{"x": 1}')], "[(f x=1)]"),
        (PLAIN, [U | {"name": "x"}, U | {"name": "x"}], "[user u][user u]"),
        (PLAIN, [U | {"name": "x"}, U | {"name": "y"}], "[user x: u][user y: u]"),
        (
            refusing("m.thinking and m.content") + PLAIN,
            [calling("f", content="a") | {"thinking": "t"}],
            "[assistant t\n\na(f {})]",
        ),
        (PARTS, [U], "[u]"),
        (STRINGS, [said("user", [{"type": "text", "text": text} for text in "ab"])], "[a\nb]"),
        (each("{{ m.content.split('</think>')[-1] }}"), [U, said("assistant", "hm</think>"), U], "uu"),
    ],
)
def test_a_conversation_is_adapted_no_more_than_its_template_needs(source, messages, expected):
    before = json.dumps(messages)
    assert prompt(source, messages) == expected
    assert json.dumps(messages) == before


def test_what_a_tool_lacks_is_supplied():
    source = (
        "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}"
        "{% for k, v in t.function.parameters.properties.items() %}{{ k + '=' + v.type + v.description }}"
        "{% endfor %};{% endfor %}"
    )
    tools = [tool(name="f"), tool(name="g", description="G", parameters={"properties": {"x": {}}})]
    assert prompt(source + PLAIN, [U], tools=tools) == "f:;g:Gx=any;[user u]"


@pytest.mark.parametrize(
    ("source", "messages", "part"),
    [
        (each(TURN, "m.role == 'user'"), [S, U, A, U], "messages[2].content"),
        (each("{{ m.content[:3] }}"), [said("user", "too long")], "messages[0].content"),
        (refusing("'a' in m.content") + PLAIN, [U, said("assistant", "b"), U, A, U], "messages[3]"),
        (PLAIN, [said("user", [{"type": "image"}])], "messages[0].content[0]"),
        ("{{ tools[0] }}" + PLAIN, [U], "tools[1]"),
        ("{% for t in tools or [] %}{{ 1 / (t.function.name != 'g') }}{% endfor %}" + PLAIN, [U], "tools[1]"),
    ],
)
@pytest.mark.filterwarnings("ignore:The chat template never reads")
def test_a_part_that_cannot_be_rendered_is_named(source, messages, part):
    with pytest.raises(ConversationError, match=re.escape(f"{part} cannot be put in the prompt")):
        prompt(source, messages, tools=[tool(name=name) for name in "fgh"])


@pytest.mark.parametrize("source", [NO_CALLS, KEYED_ARGUMENTS])
@pytest.mark.parametrize("arguments", [{"x": "<|end|>"}, '{"x": "\\u003c|end|>"}', "<|start|>"])
def test_an_adapted_call_stays_text(source, arguments):
    assert not {START, END} & {*tokens_of(source, [calling("f", arguments=arguments)])}


@pytest.mark.parametrize(
    "source",
    [
        FIRST_INSTRUCTION,
        ALTERNATING,
        ALTERNATING_BESIDE_CALLS,
        ONE_CALL,
        CALLS_OR_TEXT,
        NO_CALLS,
        NO_RESULTS,
        SHORT_IDS,
        KEYED_ARGUMENTS,
        PARTS,
    ],
    ids=range(10),
)
def test_each_text_of_a_random_conversation_is_in_the_prompt_once(source):
    draw, tokenizer = random.Random(0), Tokenizer(BYTES, ChatTemplate(source, {}))
    for _ in range(30):
        words, messages = (f"w{number}w" for number in range(1000)), []
        for role in draw.choices(["system", "developer", "user", "assistant", "tool", "calls"], k=6):
            if role != "calls":
                messages.append(said(role, next(words)))
                continue
            names = [next(words) for _ in range(draw.randint(1, 3))]
            messages.append(calling(*names, content=draw.choice(["", next(words)])))
            messages += [
                said("tool", next(words), tool_call_id=name) for name in draw.sample(names, len(names))
            ]
        written = sorted({*re.findall(r"w\d+w", json.dumps(messages))})
        shown = re.findall(r"w\d+w", tokenizer.decode(tokenizer.encode_chat(messages)))
        assert sorted(set(shown) if source == SHORT_IDS else shown) == written, messages  # an id is a name
